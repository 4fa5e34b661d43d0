// How each node's last run ended. ComfyUI gives results to whichever tab is open, and forgets them at an undo, so we
// keep our own: by tab, and each with the signature that it is true of.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { answerTo, currentTab, filesOf, noteWhatWidgetsGave, signature } from "./prompts.js";

const outcomes = new WeakMap(); // by tab, then by node id: `{signature, report}` or `{signature, failure}`
const jobs = new Map(); // by prompt id
let inOrder = Promise.resolve(); // a job's first event can arrive before the answer that gives its id

export const outcomeOf = (id) => outcomes.get(currentTab())?.get(id);

export function watchRuns(changed) {
  const later = (action) => (inOrder = inOrder.then(action).catch(console.error).then(changed));

  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, data, options, ...rest) {
    const prompt = JSON.parse(JSON.stringify(data.output));
    const job = { tab: currentTab(), prompt, targets: options?.partialExecutionTargets, done: new Set() };
    const files = filesOf(prompt);
    noteWhatWidgetsGave(prompt).catch(console.error);
    const queued = queuePrompt.call(this, number, data, options, ...rest);
    const answer = queued.catch((error) => error.response ?? {});
    later(async () => accept({ ...job, files: await files }, await answer));
    return queued;
  };

  const tabs = app.extensionManager.workflow;
  tabs.$onAction?.(({ name, args: [tab], after }) => {
    if (name === "saveAs") after(({ path }) => outcomes.set(tabs.getWorkflowByPath(path), new Map(outcomes.get(tab))));
  });

  for (const event of Object.keys(HANDLERS)) api.addEventListener(event, ({ detail }) => later(() => handleEvent(event, detail)));
  api.addEventListener("reconnected", () => later(() => jobs.forEach((job) => (job.missedEvents = true))));
  api.addEventListener("status", () => jobs.size && later(catchUp)); // sent on connecting, and when the queue changes
}

const HANDLERS = {
  execution_cached: (job, { nodes }) => nodes.forEach((id) => job.done.add(id)),
  executed: (job, { node, output }) => output?.weightloom && record(job, node, { report: joined(output.weightloom) }),
  execution_success: (job) => end(job),
  execution_interrupted: (job) => end(job, "The run was cancelled."),
  execution_error(job, { node_id, exception_message }) {
    record(job, node_id, { failure: exception_message.trim() });
    end(job, `The run stopped at ${titleOf(job, node_id)}.`);
  },
};

/** Joins a node's reports into one: after a Sweep, it has one for each result. */
function joined(parts) {
  if (parts.length === 1) return parts[0];
  const everywhere = (warning) => parts.every((it) => it.warnings.includes(warning));
  const titles = parts.map(({ rows }, index) => (rows[0]?.[0] === "With" ? rows[0][1] : `Result ${index + 1}`));
  const warnings = parts.flatMap((it, index) => it.warnings.map((text) => (everywhere(text) ? text : `${titles[index]}: ${text}`)));
  return { rows: [], warnings: [...new Set(warnings)], view: { parts: parts.map((it, index) => [titles[index], it]) } };
}

function handleEvent(event, detail) {
  const job = jobs.get(detail.prompt_id);
  if (job && (!job.missedEvents || event === "executed")) HANDLERS[event](job, detail);
}

/** Reads from the history how jobs ended whose events were lost while the socket was down. A new server has none. */
async function catchUp() {
  for (const job of [...jobs.values()].filter((it) => it.missedEvents)) {
    const queue = await answerTo("/queue"); // first, since a job moves from there to the history
    if (!queue?.queue_running || [...queue.queue_running, ...queue.queue_pending].some(([, id]) => id === job.id)) continue;
    const history = await answerTo(`/history/${job.id}`);
    if (!history) continue;
    const { outputs = {}, status } = history[job.id] ?? {};
    for (const [node, output] of Object.entries(outputs)) HANDLERS.executed(job, { node, output });
    for (const [event, detail] of status?.messages ?? []) HANDLERS[event]?.(job, detail);
    if (!status) end(job, "ComfyUI was restarted, or its queue was cleared.");
  }
}

function end(job, cause) {
  if (cause) giveUp(job, cause);
  jobs.delete(job.id);
}

function accept(job, { prompt_id, node_errors }) {
  const refused = Object.entries(node_errors ?? {});
  for (const [id, { errors }] of refused) record(job, id, { failure: errors.map(reason).join(" ") });
  for (const [id, { dependent_outputs }] of refused) giveUp(job, `${titleOf(job, id)} was refused.`, dependent_outputs);
  if (prompt_id) jobs.set(prompt_id, { ...job, id: prompt_id });
  else giveUp(job, "The run did not start.");
}

const reason = ({ type, message, details }) =>
  type === "custom_validation_failed" ? details.replace(/^\w+ - /, "") : `${message}: ${details}`;

const titleOf = ({ prompt }, id) => `${prompt[id]?._meta?.title ?? "node"} #${id}`;

/** Marks the Saves that a job did not reach as failed, so that they do not go on saying "Saved". */
function giveUp(job, cause, ids = job.targets ?? Object.keys(job.prompt)) {
  for (const id of ids) {
    const saves = job.prompt[id]?.class_type?.startsWith("WeightloomSave");
    if (saves && !job.done.has(id)) record(job, id, { failure: `Not saved. ${cause}` });
  }
}

function record(job, id, outcome) {
  if (!outcomes.has(job.tab)) outcomes.set(job.tab, new Map());
  outcomes.get(job.tab).set(id, { ...outcome, signature: signature(job.prompt, id, job.files) });
  job.done.add(id);
}
