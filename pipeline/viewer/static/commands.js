// The commands that put the review to use.

import { el, notice } from "./dom.js";

export function reviewCommands(review) {
  if (review?.problem) return notice(review.problem, "bad");
  return review?.commands.map(({ purpose, command }) => {
    const words = command.split(/( )/).map((word) => (word === " " ? word : el("span", {}, word))); // A flag stays on one line.
    const copy = el("button.small", {}, "Copy");
    copy.onclick = () => navigator.clipboard.writeText(command).then(() => (copy.textContent = "Copied"));
    return el("div.command", {}, el("p", {}, el("span", {}, purpose), copy), el("code", {}, words));
  });
}
