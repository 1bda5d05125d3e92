// Talking to the server.

import { address } from "./address.js";

const GONE = "The viewer has stopped. Start it again, and open the address that it prints.";

export function url(path, query = {}) {
  return `${path}?${new URLSearchParams({ run: address().run ?? "", ...query })}`;
}

export const ofSlide = (id, rest) => `/api/slides/${encodeURIComponent(id)}/${rest}`;

export async function ask(path, { method = "GET", body, signal } = {}) {
  const content = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(url(path), { method, signal, ...content }).catch((error) => {
    throw signal?.aborted ? error : new Error(GONE);
  });
  if (response.ok) return response.json();
  const said = await response.json().catch(() => ({}));
  throw new Error(said.error ?? (response.status === 403 ? GONE : "The viewer failed. Its terminal says where."));
}
