// The review page. The API key and the files are kept only in memory, and no string is inserted as HTML.
"use strict";

const EXPORT_FORMATS = {
  fcs: { label: "FCS with scores", suffix: "scored.fcs" },
  gatingml: { label: "Gating-ML", suffix: "gates.xml" },
  h5ad: { label: "AnnData", suffix: "scored.h5ad" },
};
const getElement = (id) => document.getElementById(id);
let selectedFiles = [];
let hasSelectedFiles = false;
let diagnosticFiles = [];
let pendingRequest = null;

// An error to show to the user. `status` is the HTTP status, if there was a response.
class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function showStatus(statusMessage, errorMessage = "") {
  getElement("status").textContent = statusMessage;
  getElement("error").textContent = errorMessage;
  getElement("error").hidden = !errorMessage;
}

const showError = (errorMessage) => showStatus("", errorMessage);

async function parseErrorResponse(request) {
  try {
    const { code, message } = JSON.parse(await request.response.text()).error;
    return new RequestError(`Error (${code}): ${message}`, request.status);
  } catch {
    // A reverse proxy's error response does not have the service's JSON schema.
    return new RequestError(`The service responded with status ${request.status}. Try again.`, request.status);
  }
}

// POST `body` to `url`, or GET without one, and resolve to a Blob. `fetch` cannot report upload progress.
function sendRequest(url, body) {
  pendingRequest?.abort();
  const request = new XMLHttpRequest();
  pendingRequest = request;
  const apiKey = getElement("key").value.trim();
  request.open(body ? "POST" : "GET", url);
  request.responseType = "blob";
  if (apiKey) request.setRequestHeader("Authorization", `Bearer ${apiKey}`);
  request.upload.onprogress = ({ loaded, total }) => {
    getElement("progress").value = loaded / total;
    showStatus("Uploading the files…");
  };
  request.upload.onload = () => {
    getElement("progress").removeAttribute("value");
    showStatus("Scoring the cells…");
  };
  getElement("progress").hidden = getElement("cancel").hidden = !body;
  return new Promise((resolve, reject) => {
    request.onloadend = () => {
      getElement("progress").hidden = getElement("cancel").hidden = true;
    };
    request.onload = async () => {
      if (request.status === 200) resolve(request.response);
      else reject(await parseErrorResponse(request));
    };
    request.onabort = () => showStatus("Cancelled.");
    request.onerror = () =>
      reject(new RequestError("The service cannot be reached, or a file has changed since it was selected. Check both."));
    request.send(body);
  });
}

// Return an event listener that runs `action`, displays a RequestError, and prompts for the API key on status 401.
function createHandler(action) {
  return async (event) => {
    event?.preventDefault();
    try {
      await action(event);
    } catch (error) {
      if (!(error instanceof RequestError)) throw error;
      if (error.status !== 401) return showError(error.message);
      const wasPrompted = !getElement("authentication").hidden;
      getElement("authentication").hidden = false;
      getElement("key").focus();
      if (wasPrompted) showError("The service does not accept this key. Check it and try again.");
      else showStatus("This service requires an API key.");
    }
  };
}

async function listModels() {
  const response = await sendRequest("v1/models");
  const { models } = JSON.parse(await response.text());
  const isChampion = (model) => model.aliases.includes("champion");
  models.sort((first, second) => isChampion(second) - isChampion(first));
  const options = models.map(({ name, version, variant, aliases }) => {
    const reference = `${name}/${version}`;
    return new Option(`${reference} (${[variant, ...aliases].join(", ")})`, reference);
  });
  const previousSelection = getElement("model").value;
  getElement("model").replaceChildren(...options);
  if (previousSelection) getElement("model").value = previousSelection;
  getElement("authentication").hidden = true;
  getElement("case").hidden = !models.length;
  showStatus(models.length ? "" : "No model is registered. Train and register one, then reload this page.");
  getElement("model").focus();
}

// Called on every input change, so that a report is never displayed with other files or another model.
function clearResult() {
  pendingRequest?.abort();
  getElement("result").hidden = true;
  getElement("report").removeAttribute("srcdoc");
  showStatus("");
}

// Fill the table `tableId` with a row for each of `files`, and return each file with the inputs of `fieldNames`.
function listFiles(tableId, files, fieldNames) {
  const tableBody = getElement(tableId).tBodies[0];
  tableBody.replaceChildren();
  getElement(tableId).hidden = !files.length;
  return Array.from(files, (file) => {
    const row = tableBody.insertRow();
    row.insertCell().textContent = file.name;
    const [tubeInput, visitInput] = fieldNames.map((fieldName) => {
      const input = row.insertCell().appendChild(document.createElement("input"));
      input.setAttribute("aria-label", `${fieldName} of ${file.name}`);
      return input;
    });
    return { file, tubeInput, visitInput };
  });
}

function selectDiagnosticFiles(files) {
  clearResult();
  diagnosticFiles = listFiles("selected-diagnostic", files, ["Tube"]);
}

// New files may be another patient's, so they inherit nothing that was entered for the previous files.
function selectFiles(files) {
  if (hasSelectedFiles) {
    for (const id of ["name", "covariates"]) getElement(id).value = "";
    for (const id of ["compensated", "keywords"]) getElement(id).checked = false;
  }
  hasSelectedFiles = true;
  const hadDiagnosticFiles = diagnosticFiles.length > 0;
  getElement("diagnostic").value = "";
  getElement("diagnostic").disabled = !files.length;
  selectDiagnosticFiles([]);
  selectedFiles = listFiles("selected-files", files, ["Tube", "Visit"]);
  if (hadDiagnosticFiles) showStatus("The diagnostic files were cleared. Choose this patient's, if there are any.");
}

function dropFiles({ target, dataTransfer: { files } }) {
  if (!files.length) return;
  if (!getElement("diagnostic-field").contains(target)) {
    getElement("files").files = files;
    selectFiles(files);
  } else if (selectedFiles.length) {
    getElement("diagnostic").files = files;
    selectDiagnosticFiles(files);
  } else {
    showError("Choose the case's files before the diagnostic files.");
  }
}

function readCovariates() {
  const lines = getElement("covariates").value.split("\n").filter((line) => line.trim());
  const entries = lines.map((line) => line.match(/^\s*(.+?)\s*=\s*(.+?)\s*$/)?.slice(1));
  if (entries.includes(undefined)) throw new RequestError("Write each covariate as NAME=VALUE, one per line.");
  return Object.fromEntries(entries);
}

function buildCaseRequest() {
  if (!selectedFiles.length) throw new RequestError("Choose the case's files first.");
  const caseId = getElement("name").value.trim() || selectedFiles.map(({ file }) => file.name).join(", ");
  const body = new FormData();
  body.append("case", caseId);
  body.append("covariates", JSON.stringify(readCovariates()));
  for (const { file, tubeInput, visitInput } of selectedFiles) body.append(`${tubeInput.value}@${visitInput.value}`, file);
  for (const { file, tubeInput } of diagnosticFiles) body.append(`diagnostic:${tubeInput.value}`, file);
  return { caseId, body, query: { model: getElement("model").value, compensated: getElement("compensated").checked } };
}

function saveFile(blob, fileName) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  showStatus(`Saved ${fileName}.`);
}

function createButton(label, action) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: label });
  button.addEventListener("click", createHandler(action));
  return button;
}

const getFileStem = (fileName) => fileName.replace(/\.(fcs|lmd|h5ad|csv|tsv|txt|parquet|arrow)$/i, "").slice(0, 120);

function createExportRow(caseRequest, { name, formats }, sampleIndex) {
  const row = document.createElement("p");
  for (const format of formats) {
    const { label, suffix } = EXPORT_FORMATS[format];
    const button = createButton(label, async () => {
      const query = { ...caseRequest.query, format, sample: sampleIndex + 1, keywords: getElement("keywords").checked };
      const blob = await sendRequest(`v1/export?${new URLSearchParams(query)}`, caseRequest.body);
      saveFile(blob, `${getFileStem(name)}.${suffix}`);
    });
    button.setAttribute("aria-label", `${label} of ${name}`);
    row.append(button);
  }
  row.append(name);
  return row;
}

async function requestReport() {
  clearResult();
  const caseRequest = buildCaseRequest();
  const reportBlob = await sendRequest(`v1/report?${new URLSearchParams(caseRequest.query)}`, caseRequest.body);
  const html = await reportBlob.text();
  const reportDocument = new DOMParser().parseFromString(html, "text/html");
  const samples = JSON.parse(reportDocument.getElementById("downloads").textContent);
  getElement("downloads").replaceChildren(
    createButton("Save the report", () => saveFile(reportBlob, `${getFileStem(caseRequest.caseId)}.report.html`)),
    ...samples.map((sample, index) => createExportRow(caseRequest, sample, index)),
  );
  getElement("result").hidden = false;
  getElement("report").srcdoc = html;
  showStatus(`The report is ready. The call is ${reportDocument.getElementById("call").textContent}.`);
  getElement("heading").focus();
}

getElement("authentication").addEventListener("submit", createHandler(listModels));
getElement("case").addEventListener("submit", createHandler(requestReport));
getElement("case").addEventListener("input", clearResult);
getElement("files").addEventListener("change", (event) => selectFiles(event.target.files));
getElement("diagnostic").addEventListener("change", (event) => selectDiagnosticFiles(event.target.files));
getElement("cancel").addEventListener("click", () => pendingRequest?.abort());
// The whole window is the drop target, because the browser would navigate to a file dropped outside `#drop`.
for (const eventType of ["dragover", "dragleave", "drop"]) {
  addEventListener(eventType, (event) => {
    event.preventDefault();
    getElement("drop").classList.toggle("drag-over", eventType === "dragover");
    if (eventType === "drop") dropFiles(event);
  });
}
addEventListener("message", ({ source, data }) => {
  const iframe = getElement("report");
  if (source === iframe.contentWindow) iframe.style.height = `${Number(data.height) + 2}px`;
});
createHandler(listModels)();
