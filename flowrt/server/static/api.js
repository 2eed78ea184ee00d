// Calls to the server. A token is asked for when one is needed, and kept for this tab only.

import { byId } from "./dom.js";

export class Failure extends Error {
  constructor(message, status, field = "") {
    super(message);
    Object.assign(this, { status, field });
  }
}

export async function call(path, { body, signal } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { "content-type": "application/json" };
  if (token) headers.authorization = `Bearer ${token}`;
  let response, reply;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body, headers, signal });
    reply = await response.json();
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Failure("The server does not answer. Is it still running?", 0);
  }
  if (response.status === 401 && (await askForToken(token))) return call(path, { body, signal });
  if (!response.ok) throw new Failure(reply.error.message, response.status, reply.error.field);
  return reply;
}

function askForToken(refused) {
  const dialog = byId("login");
  const form = dialog.querySelector("form");
  byId("login-note").textContent = refused
    ? "The server does not know that token. Try another."
    : "Paste your API token. It is kept until you close this tab.";
  form.reset();
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    const onClose = () => {
      const token = form.token.value.trim();
      if (token && form.checkValidity()) sessionStorage.setItem("token", token);
      resolve(Boolean(token));
    };
    dialog.addEventListener("close", onClose, { once: true });
  });
}
