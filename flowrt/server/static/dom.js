// Every string goes into the page through here, as a text node and never as markup.

export const byId = (id) => document.getElementById(id);

/** `name` may carry classes, as in "li.match.text". Empty children are left out. */
export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...children.flat().filter(Boolean));
  return made;
}

/** The server's messages begin in lower case, and quote names in backticks. */
export function notice(title, message, ...more) {
  const sentence = message.replace(/^[a-z]/, (first) => first.toUpperCase());
  const parts = sentence.split("`").map((part, n) => (n % 2 ? element("code", {}, part) : part));
  return element("div.notice", {}, element("h2", {}, title), element("p", {}, parts), more);
}

export function errorNotice(title, error, retry) {
  const mayPass = retry && (error.status === 0 || error.status >= 500);
  const again = mayPass && element("button", { onclick: retry }, "Try again");
  const made = notice(title, error.message, again);
  made.classList.add("error");
  made.role = "alert";
  return made;
}
