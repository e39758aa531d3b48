// Calls users' JavaScript, one call at a time. The argument is the descriptor of a socket that carries JSON lines.
// Request: {code, parameters} or {file, name}, with `kind`, and `args` unless the code is only to be loaded.
// Response: 1 if the process is reusable or else 0, followed by {result, displayValue} or {error}.
"use strict";
const { AsyncLocalStorage } = require("node:async_hooks");
const { createRequire } = require("node:module");
const net = require("node:net");
const path = require("node:path");
const timers = { ...require("node:timers/promises") };
const { inspect } = require("node:util");
const isolation = require("./node_isolation.cjs");

const MAX_SOCKET_WAIT_MS = 8;
// The user's code may replace these.
const { parse, stringify } = JSON;
const AsyncFunction = (async () => {}).constructor;
const localRequire = createRequire(path.join(process.cwd(), "inline.js"));
const currentCall = new AsyncLocalStorage();

// Yield the candidate function bodies for `code`. The first one that parses is used.
function* generateBodies(code) {
  const trimmed = code.trim().replace(/[;\s]+$/, "");
  yield `return (${trimmed}\n)`;
  if (!trimmed.includes("\n")) {
    for (let end = trimmed.lastIndexOf(";"); end > 0; end = trimmed.lastIndexOf(";", end - 1)) {
      yield `${trimmed.slice(0, end)}; return (${trimmed.slice(end + 1)}\n)`;
    }
  }
  yield code;
}

function compileFunction({ code, parameters }) {
  let syntaxError;
  for (const body of generateBodies(code)) {
    try {
      const compiled = new AsyncFunction("require", ...parameters, body);
      return (...args) => compiled(localRequire, ...args);
    } catch (error) {
      syntaxError = error;
    }
  }
  throw syntaxError;
}

async function importFunction({ file, name, kind }) {
  const loaded = await isolation.loadModule(file);
  const candidates = name ? [loaded[name], loaded.default?.[name]] : [loaded.default?.default, loaded.default];
  const target = candidates.find((candidate) => typeof candidate === "function");
  if (target) return target;
  if (kind === "data" && candidates.some(Boolean)) return () => candidates.find(Boolean);
  throw new Error(name ? `it exports no function ${name}` : "its default export is not a function");
}

const CALLING_CONVENTIONS = {
  function: (target, args) => target(...args),
  data: (target, args) => target(...args),
  async check(target, args) {
    const result = await target(...args);
    if (result === null || typeof result !== "object") return result;
    return { pass: result.pass, score: result.score, reason: result.reason };
  },
  // Inline code is an expression over the arguments, or a function of them.
  async parser(target, args) {
    const result = await target(...args);
    return typeof result === "function" ? result(...args) : result;
  },
  provider: (Provider, [prompt, options, context]) => new Provider(options).callApi(prompt, context, {}),
};

async function handleRequest(request) {
  const target = request.file ? await importFunction(request) : compileFunction(request);
  if (!request.args) return "{}";
  const result = await CALLING_CONVENTIONS[request.kind](target, request.args);
  return stringify({ result, displayValue: inspect(result, { depth: 1, maxStringLength: 80 }).slice(0, 80) });
}

function formatError(error) {
  return stringify({ error: error instanceof Error ? `${error.name}: ${error.message}` : inspect(error) });
}

const socket = new net.Socket({ fd: Number(process.argv[2]) });
let pendingCall = null;

async function finishCall(call, response, mayReuse) {
  if (call !== pendingCall) return;
  pendingCall = null;
  // The microtasks that the call left behind may still change the state.
  await timers.setImmediate();
  // `fetch` releases its socket shortly after the response is read.
  for (let waitMs = 1; waitMs <= MAX_SOCKET_WAIT_MS && countSockets() > 0; waitMs *= 2) {
    await timers.setTimeout(waitMs);
    await timers.setImmediate();
  }
  const isReusable = mayReuse && isolation.resetState();
  socket.write(`${isReusable ? 1 : 0}${response}\n`);
}

function countSockets() {
  return process.getActiveResourcesInfo().filter((resource) => resource === "TCPSocketWrap").length;
}

process.on("unhandledRejection", () => {});
// An error in a callback of an earlier call is ignored.
process.on("uncaughtException", (error) => {
  const call = currentCall.getStore() ?? pendingCall;
  if (call) finishCall(call, formatError(error), false);
});

// Not `readline`, which also ends a line at a U+2028 in an answer.
let line = "";
socket
  .setEncoding("utf8")
  .on("close", () => process.exit())
  .on("data", (chunk) => {
    line += chunk;
    if (!chunk.endsWith("\n")) return;
    const call = (pendingCall = parse(line));
    line = "";
    currentCall.run(call, handleRequest, call).then(
      (response) => finishCall(call, response, true),
      (error) => finishCall(call, formatError(error), true),
    );
  });
setImmediate(() => {
  isolation.recordInitialState();
  socket.write("\n");
});
