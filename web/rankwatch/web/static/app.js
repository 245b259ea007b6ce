"use strict";

const stale = document.getElementById("stale");
let freshAt = new Date();

function markStale(reason) {
  stale.textContent = `Not updated since ${freshAt.toLocaleTimeString()}: ${reason}.`;
  stale.hidden = false;
  document.body.classList.add("is-stale");
}

document.addEventListener("htmx:error", () => markStale("the server does not answer"));
document.addEventListener("htmx:after:request", (event) => {
  const status = event.detail.ctx.response.status;
  if (status >= 400) {
    markStale(status === 401 ? "reload to log in again" : `the server answers HTTP ${status}`);
    return;
  }
  freshAt = new Date();
  stale.hidden = true;
  document.body.classList.remove("is-stale");
});

// A hidden tab need not poll. Nor may an update take away text that is being selected or typed.
document.addEventListener("htmx:before:request", (event) => {
  const busy = !getSelection().isCollapsed || document.activeElement.value;
  if (document.hidden || busy) {
    event.preventDefault();
    if (Date.now() - freshAt > 5000) {
      markStale(busy ? "updates wait while text is selected or typed" : "the tab was hidden");
    }
  }
});

// navigator.clipboard needs HTTPS, which many clusters do not have.
document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const fill = (copy) => {
    copy.clipboardData.setData("text/plain", button.dataset.copy);
    copy.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
  const label = button.textContent;
  if (label === "Copied") return;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = label), 1500);
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.focus();
  }
});
