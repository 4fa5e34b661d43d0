// How each node's last run ended. ComfyUI gives results to whichever tab is open, and forgets them at an undo, so we
// keep our own: by tab and owner, and each with the signature that it is true of.
import { api } from "../../scripts/api.js";
import { memoryOf, restoredMemories } from "./memory.js";
import { currentOwners } from "./owners.js";
import { answerTo, filesOf, noteWhatWidgetsGave, signature } from "./prompts.js";

const runs = new Map(); // `{job, memory}` by prompt id, until the job ends
let inOrder = Promise.resolve(); // a job's first event can arrive before the answer that gives its id

/** A `signature`, with a `report`, a `failure` or both. */
export const outcomeOf = (owner) => memoryOf().outcomes[owner];

export function watchRuns(changed) {
  const later = (action) => (inOrder = inOrder.then(action).catch(console.error).then(changed));

  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, data, options, ...rest) {
    const prompt = JSON.parse(JSON.stringify(data.output));
    const job = { prompt, owners: currentOwners(), targets: options?.partialExecutionTargets?.slice(), done: {} };
    const [memory, files] = [memoryOf(), filesOf(prompt)];
    noteWhatWidgetsGave(prompt).catch(console.error);
    const queued = queuePrompt.call(this, number, data, options, ...rest);
    const answer = queued.catch((error) => error.response ?? {});
    later(async () => accept({ job: { ...job, files: await files }, memory }, await answer));
    return queued;
  };

  for (const memory of restoredMemories()) {
    for (const job of Object.values(memory.jobs)) runs.set(job.id, { job, memory, missedEvents: true });
  }
  later(catchUp);
  for (const event of Object.keys(HANDLERS)) api.addEventListener(event, ({ detail }) => later(() => handleEvent(event, detail)));
  api.addEventListener("reconnected", () => later(() => runs.forEach((run) => (run.missedEvents = true))));
  api.addEventListener("status", () => runs.size && later(catchUp)); // sent on connecting, and when the queue changes
}

const HANDLERS = {
  execution_cached: ({ job }, { nodes }) => nodes.forEach((id) => (job.done[id] = true)),
  executed: (run, { node, output }) => output?.weightloom && record(run, node, { report: joined(output.weightloom) }),
  weightloom_saved(run, { node, names, paths }) {
    const report = { rows: names.map((name) => ["Saved", name]), warnings: [], view: { saved: paths } };
    record(run, node, { failure: `The run was stopped after ${names.length} of its files. The rest were not saved.`, report });
  },
  execution_success: (run) => end(run),
  execution_interrupted(run, { node_id }) {
    giveUp(run, "The run was cancelled.", [node_id], () => true);
    end(run, "The run was cancelled.");
  },
  execution_error(run, { node_id, exception_message }) {
    record(run, node_id, { failure: exception_message.trim() });
    end(run, `The run stopped at ${titleOf(run, node_id)}.`);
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
  const run = runs.get(detail.prompt_id);
  if (run && !(run.missedEvents && event.startsWith("execution_"))) HANDLERS[event](run, detail);
}

/** Reads from the history how jobs ended whose events were lost in a reload or an outage. A new server has none. */
async function catchUp() {
  for (const run of [...runs.values()].filter((it) => it.missedEvents)) {
    const queue = await answerTo("/queue"); // first, since a job moves from there to the history
    if (!queue?.queue_running || [...queue.queue_running, ...queue.queue_pending].some(([, id]) => id === run.job.id)) continue;
    const history = await answerTo(`/history/${run.job.id}`);
    if (!history) continue;
    const { outputs = {}, status } = history[run.job.id] ?? {};
    for (const [node, output] of Object.entries(outputs)) HANDLERS.executed(run, { node, output });
    for (const [event, detail] of status?.messages ?? []) HANDLERS[event]?.(run, detail);
    if (!status) end(run, "ComfyUI was restarted, or its queue was cleared.");
  }
}

function end(run, cause) {
  if (cause) giveUp(run, cause);
  runs.delete(run.job.id);
  delete run.memory.jobs[run.job.id];
}

function accept(run, { prompt_id, node_errors }) {
  const refused = Object.entries(node_errors ?? {});
  for (const [id, { errors }] of refused) record(run, id, { failure: errors.map(reason).join(" ") });
  for (const [id, { dependent_outputs }] of refused) giveUp(run, `${titleOf(run, id)} was refused.`, dependent_outputs);
  if (!prompt_id) return giveUp(run, "The run did not start.");
  run.memory.jobs[prompt_id] = Object.assign(run.job, { id: prompt_id });
  runs.set(prompt_id, run);
}

const reason = ({ type, message, details }) =>
  type === "custom_validation_failed" ? details.replace(/^\w+ - /, "") : `${message}: ${details}`;

const titleOf = ({ job }, id) => `${job.prompt[id]?._meta?.title ?? "node"} #${id}`;

const isOutput = (type) => LiteGraph.registered_node_types[type]?.nodeData.output_node;

/** Marks the output nodes that a job did not finish as failed, so that a Save does not go on saying "Saved". */
function giveUp(run, cause, ids = run.job.targets ?? Object.keys(run.job.prompt), isMeant = isOutput) {
  const { prompt, owners, done } = run.job;
  for (const id of ids.filter((it) => owners[it] && !done[it] && isMeant(prompt[it]?.class_type))) {
    record(run, id, { failure: `Not ${prompt[id].class_type.startsWith("WeightloomSave") ? "saved" : "finished"}. ${cause}` });
  }
}

function record({ job, memory }, id, outcome) {
  if (job.owners[id]) memory.outcomes[job.owners[id]] = { ...outcome, signature: signature(job.prompt, id, job.files) };
  job.done[id] = true;
}
