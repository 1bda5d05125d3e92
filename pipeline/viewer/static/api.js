// Requests to the viewer's server.

import { address } from "./address.js";

const STOPPED = "The viewer has stopped. Start it again, and open the address that it prints.";
const FAILED = "The viewer failed. Its terminal says where.";

/** The address of something in the chosen run, unless `query` names another. */
export function url(path, query = {}) {
  return `${path}?${new URLSearchParams({ run: address().run ?? "", ...query })}`;
}

export function slidePath(id, rest) {
  return `/api/slides/${encodeURIComponent(id)}/${rest}`;
}

/** Return the server's JSON answer, or throw an error whose message is for the user. Options go to `fetch`. */
export async function ask(path, { query, body, ...options } = {}) {
  if (body) {
    options.body = JSON.stringify(body);
    options.headers = { "Content-Type": "application/json" };
  }
  let response;
  try {
    response = await fetch(url(path, query), options);
  } catch (error) {
    throw options.signal?.aborted ? error : new Error(STOPPED);
  }
  if (response.ok) return response.json();
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? (response.status === 403 ? STOPPED : FAILED));
}
