// Submits the forms that respond to a pending request.
const { callApi, submitForm } = window.perdure;

// The JSON is assembled as text, because parsing it in JavaScript would round large integers and long decimals.
function serializeArguments(form) {
  const entries = [...form.querySelectorAll("[data-argument]")].map(
    (field) => `${JSON.stringify(field.dataset.argument)}: ${serializeField(field)}`,
  );
  return entries.length ? `{${entries.join(", ")}}` : "null";
}

function serializeField(field) {
  if (field.value === field.defaultValue) return field.dataset.json;
  if ("text" in field.dataset) return JSON.stringify(field.value);
  try {
    JSON.parse(field.value);
  } catch {
    throw new Error(`${field.dataset.argument} is not JSON. Write a number as 1200.50, and put text in "quotes".`);
  }
  return field.value;
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.dataset.respond) return;
  event.preventDefault();
  submitForm(form, () => {
    const decision = event.submitter?.value || form.dataset.respond;
    const fields = { id: form.dataset.pending, decision, text: form.text?.value || null, note: form.note?.value || null };
    const body = `${JSON.stringify(fields).slice(0, -1)}, "arguments": ${serializeArguments(form)}}`;
    return callApi(`/v1/tasks/${encodeURIComponent(form.dataset.task)}/respond`, body);
  });
});
