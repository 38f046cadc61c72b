// The chat page. The server renders every turn; this script sends messages and streams the text of open turns.
const { basePath, csrfHeaders, callApi, submitForm, refreshPage } = window.perdure;
const composer = document.getElementById("composer");
const messageList = document.getElementById("messages");
const { conversation } = document.querySelector("[data-conversation]").dataset;
const getTaskPath = (taskId, suffix = "") => `/v1/tasks/${encodeURIComponent(taskId)}${suffix}`;

// State that the server does not have yet, which must survive a reload: the draft, its files, and the outbox of
// messages whose tasks no worker has started.
const storageKey = `perdure ${conversation}`;
const localState = { draft: "", files: [], outbox: [], ...JSON.parse(sessionStorage.getItem(storageKey)) };
const saveState = () => sessionStorage.setItem(storageKey, JSON.stringify(localState));
const streamsByTask = new Map(); // each has the text of the task's model calls, and the tool that is running
let isScrolledToEnd = true;

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function createOutboxElement({ goal, hasFailed }) {
  const statusElement = hasFailed
    ? createElement("p", "notice danger", "The agent could not take this message.")
    : createElement("p", "doing", createElement("span", "spinner"), "Sending");
  return createElement("article", "", createElement("div", "user-message", createElement("p", "text", goal)), statusElement);
}

function renderMessages() {
  const turnsByTask = new Map([...document.querySelectorAll("[data-turn]")].map((turn) => [turn.dataset.turn, turn]));
  localState.outbox = localState.outbox.filter((message) => !turnsByTask.has(message.taskId));
  saveState();
  document.getElementById("outbox").replaceChildren(...localState.outbox.map(createOutboxElement));

  for (const [taskId, turn] of turnsByTask) {
    // Browsers limit the connections to one server, so a turn that waits for a person relies on the periodic refresh.
    const activityElement = turn.querySelector("[data-doing]");
    if (activityElement) openStream(taskId);
    else streamsByTask.get(taskId)?.abort();

    const stream = streamsByTask.get(taskId);
    const textElement = turn.querySelector("[data-stream]");
    if (textElement && stream) textElement.textContent = [...stream.textsByCall.values()].at(-1) ?? "";
    if (activityElement && stream.runningTool) activityElement.textContent = `Using ${stream.runningTool}`;
  }
  localState.outbox.filter((message) => !message.hasFailed).forEach((message) => openStream(message.taskId));
  if (isScrolledToEnd) messageList.scrollTop = messageList.scrollHeight;
}

function renderAttachments() {
  const buttons = localState.files.map((file) => {
    const button = Object.assign(createElement("button", "quiet", `${file.name} ✕`), { type: "button" });
    button.ariaLabel = `Remove ${file.name}`;
    button.onclick = () => setAttachments(localState.files.filter((otherFile) => otherFile !== file));
    return button;
  });
  document.getElementById("attached").replaceChildren(...buttons);
}

function setAttachments(files) {
  localState.files = files;
  saveState();
  renderAttachments();
}

async function openStream(taskId) {
  if (!streamsByTask.has(taskId)) streamsByTask.set(taskId, { textsByCall: new Map() });
  const stream = streamsByTask.get(taskId);
  if (stream.isOpen || stream.isDone) return;
  const abortController = new AbortController();
  Object.assign(stream, { isOpen: true, abort: () => abortController.abort() });
  try {
    const headers = stream.cursor ? { ...csrfHeaders, "Last-Event-ID": stream.cursor } : csrfHeaders;
    const response = await fetch(basePath + getTaskPath(taskId, "/events"), { headers, signal: abortController.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let buffer = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const blocks = (buffer + chunk.value).split("\n\n");
      buffer = blocks.pop();
      blocks.forEach((block) => handleEventBlock(taskId, stream, block));
    }
  } catch {
    // The next refresh resumes the stream from its cursor.
  } finally {
    stream.isOpen = false;
  }
}

function handleEventBlock(taskId, stream, block) {
  const getField = (name) => block.split("\n").find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
  if (!getField("data")) return; // a keep-alive comment
  const event = JSON.parse(getField("data"));
  const isFirstEvent = !stream.cursor;
  stream.cursor = getField("id");
  if (event.kind === "text") stream.textsByCall.set(event.id, (stream.textsByCall.get(event.id) ?? "") + event.text);
  if (event.kind === "reset") stream.textsByCall.delete(event.id);
  stream.runningTool = event.status === "executing" ? event.tool : null;
  stream.isDone = event.kind === "done";

  const outboxMessage = localState.outbox.find((message) => message.taskId === taskId);
  if (outboxMessage && stream.isDone) outboxMessage.hasFailed = !event.result;
  if (isFirstEvent || stream.isDone || event.kind === "pending") refreshPage();
  else renderMessages();
}

function sendMessage() {
  return submitForm(composer, async () => {
    // The idempotency key is kept until the server has responded, so that a retry starts no second task.
    localState.idempotencyKey ??= [...crypto.getRandomValues(new Uint32Array(3))].map((number) => number.toString(36)).join("");
    saveState();
    const goal = composer.goal.value;
    const files = localState.files.map(({ id }) => ({ id }));
    const task = await callApi("/v1/tasks", { agent: composer.agent.value, goal, conversation, files, id: localState.idempotencyKey });

    localState.outbox.push({ taskId: task.task_id, goal });
    // Text that the user typed during the request stays in the composer.
    if (composer.goal.value.startsWith(goal)) composer.goal.value = composer.goal.value.slice(goal.length);
    localState.idempotencyKey = null;
    localState.draft = composer.goal.value;
    isScrolledToEnd = true;
    setAttachments([]);
    renderMessages();
  });
}

function uploadFiles(files) {
  return submitForm(composer, async () => {
    for (const file of files) {
      const formData = new FormData();
      formData.append("file", file);
      setAttachments([...localState.files, await callApi("/v1/files", formData)]);
    }
  });
}

document.addEventListener("click", ({ target }) => {
  const taskId = target.closest("[data-turn]")?.dataset.turn;
  if ("stop" in target.dataset) submitForm(composer, () => callApi(getTaskPath(taskId, "/cancel"), {}));
  if ("score" in target.dataset) submitForm(composer, () => callApi(getTaskPath(taskId, "/feedback"), { score: Number(target.dataset.score) }));
  if ("attach" in target.dataset) composer.files.click();
  if ("showsList" in target.dataset) document.querySelector(".split").classList.remove("has-detail");
});

if (composer) {
  composer.goal.value = localState.draft;
  composer.goal.addEventListener("input", () => {
    localState.draft = composer.goal.value;
    localState.idempotencyKey = null;
    saveState();
  });
  composer.goal.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.querySelector(".primary").click();
  });
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    sendMessage();
  });
  composer.files.addEventListener("change", () => uploadFiles([...composer.files.files]).then(() => (composer.files.value = "")));
  messageList.addEventListener("scroll", () => {
    isScrolledToEnd = messageList.scrollHeight - messageList.scrollTop - messageList.clientHeight < 40;
  });
  document.addEventListener("refreshed", renderMessages);
  renderAttachments();
  renderMessages();
}
