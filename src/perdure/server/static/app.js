// Shared by all pages: API calls, periodic refresh of live regions, dialogs, and local time formatting.
const basePath = document.documentElement.dataset.base;
const csrfHeaders = { "X-Perdure-Page": "1" };
const REFRESH_INTERVAL_MS = 2500;

// `body` is a value, a JSON string or a FormData. A thrown error has the server's message and the HTTP status.
async function callApi(path, body) {
  const isForm = body instanceof FormData;
  const encodedBody = isForm || typeof body === "string" ? body : JSON.stringify(body);
  const headers = isForm ? csrfHeaders : { ...csrfHeaders, "Content-Type": "application/json" };
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(basePath + path, { method, headers, body: encodedBody }).catch(() => null);
  if (!response) throw new Error("The server cannot be reached. Check the connection, and try again.");

  const responseBody = await response.json().catch(() => ({}));
  if (response.ok) return responseBody;
  const message = response.status === 401 ? "Your session has ended. Reload the page to sign in." : responseBody.error;
  throw Object.assign(new Error(message ?? "The server could not do this."), { status: response.status });
}

// Runs `action` with the form's buttons disabled, and shows any error in the form.
async function submitForm(form, action) {
  const errorElement = form.querySelector("[data-fault]");
  const buttons = form.querySelectorAll("button");
  buttons.forEach((button) => (button.disabled = true));
  errorElement.hidden = true;
  try {
    await action();
    await refreshPage();
    form.closest("dialog")?.close();
  } catch (error) {
    errorElement.textContent = error.message;
    errorElement.hidden = false;
    refreshPage();
  } finally {
    buttons.forEach((button) => (button.disabled = false));
  }
}

// Each live region's HTML as the server last sent it. An unchanged region is not replaced, so it keeps any user input.
const serverHtmlByRegion = new WeakMap();
const findLiveRegions = (root) => root.querySelectorAll("[data-live]:not([data-items]), [data-items] > *");
findLiveRegions(document).forEach((region) => serverHtmlByRegion.set(region, region.outerHTML));
// Sequence numbers, with which a response that arrives out of order is discarded.
let lastRequestNumber = 0;
let lastAppliedNumber = 0;

async function refreshPage() {
  const requestNumber = ++lastRequestNumber;
  const response = await fetch(location.href, { headers: csrfHeaders }).catch(() => null);
  if (response?.status === 401) return location.reload();
  const html = response?.ok && (await response.text().catch(() => null));
  document.getElementById("offline").hidden = Boolean(html);
  if (!html || requestNumber < lastAppliedNumber) return;
  lastAppliedNumber = requestNumber;

  const newDocument = new DOMParser().parseFromString(html, "text/html");
  const focusedId = document.activeElement.id;
  document.title = newDocument.title;
  findLiveRegions(newDocument).forEach(updateRegion);
  if (focusedId && document.activeElement === document.body) document.getElementById(focusedId)?.focus({ preventScroll: true });
  formatTimes();
  document.dispatchEvent(new Event("refreshed"));
}

// Replaces the region with the same id, preserving its open <details> and scroll position, or appends a new item.
function updateRegion(newRegion) {
  const oldRegion = document.getElementById(newRegion.id);
  if (serverHtmlByRegion.get(oldRegion) === newRegion.outerHTML) return;
  serverHtmlByRegion.set(newRegion, newRegion.outerHTML);
  if (!oldRegion) return document.getElementById(newRegion.parentElement.id)?.append(newRegion);

  for (const details of oldRegion.querySelectorAll("details[open]")) newRegion.querySelector(`#${details.id}`)?.toggleAttribute("open");
  const scrollTop = oldRegion.scrollTop;
  oldRegion.replaceWith(newRegion);
  newRegion.scrollTop = scrollTop;
}

async function pollForUpdates() {
  const startTime = performance.now();
  // Replacing a region would clear a text selection that the user is about to copy.
  if (!document.hidden && getSelection().type !== "Range") await refreshPage();
  // The interval grows with the response time, so that a slow server gets fewer requests.
  setTimeout(pollForUpdates, REFRESH_INTERVAL_MS + 4 * (performance.now() - startTime));
}

function formatRelativeTime(date, formatter) {
  const minutes = (date - Date.now()) / 60000;
  if (Math.abs(minutes) >= 1440) return formatter.format(Math.round(minutes / 1440), "day");
  if (Math.abs(minutes) >= 60) return formatter.format(Math.round(minutes / 60), "hour");
  return Math.abs(minutes) >= 1 ? formatter.format(Math.round(minutes), "minute") : "just now";
}

function formatTimes() {
  const formatter = new Intl.RelativeTimeFormat(undefined, { style: "short" });
  for (const element of document.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    const relativeText = formatRelativeTime(date, formatter);
    const absoluteText = date.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
    const isAbsolute = element.dataset.form === "full";
    const text = isAbsolute ? absoluteText : relativeText;
    if (element.textContent === text) continue;
    element.textContent = text;
    element.title = isAbsolute ? relativeText : absoluteText;
  }
}

document.addEventListener("click", async ({ target }) => {
  if (target.dataset.opens) document.getElementById(target.dataset.opens).showModal();
  if ("closes" in target.dataset) target.closest("dialog").close();
  if ("signOut" in target.dataset) {
    await callApi("/signout", {});
    sessionStorage.clear();
    location.assign(`${basePath}/signed-out`);
  }
});

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.post) return;
  event.preventDefault();
  submitForm(event.target, () => callApi(event.target.dataset.post, {}));
});

formatTimes();
if (document.querySelector("[data-live]")) {
  setTimeout(pollForUpdates, REFRESH_INTERVAL_MS);
  document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
}
window.perdure = { basePath, csrfHeaders, callApi, submitForm, refreshPage };
