// Keeps one call's state from the next: the user's modules are evaluated again for each call, and a process whose
// shared state has changed is reported as not reusable. Packages in node_modules stay loaded.
"use strict";
const fs = require("node:fs");
const { registerHooks, stripTypeScriptTypes } = require("node:module");
const { fileURLToPath, pathToFileURL } = require("node:url");
const { isModuleNamespaceObject } = require("node:util").types;
const vm = require("node:vm");

// An ES module cannot be unloaded, so each evaluation keeps its memory.
const MAX_HEAP_BYTES = 300e6;
const IMPORT_SUFFIXES = [".ts", ".js", "/index.ts", "/index.js"];
const NAMED_IMPORT = /^import\s*\{([^}]*)\}\s*from\s*(["'][^"']+["']);?/gm;
const { getOwnPropertyDescriptor, ownKeys } = Reflect;
const { stringify } = JSON;
const { is } = Object;

const isUserFile = (location) => !/[\\/]node_modules[\\/]/.test(location);
const watchedObjects = new Map();
const loadedModules = new Map();
const commonJsFiles = new Set();
let callIndex = 0;
let initialState, initialModules;

// `fetch` stores its connection pool under such a symbol.
const listKeys = (object) => ownKeys(object).filter((key) => !key.description?.startsWith("undici."));

function watchObject(object) {
  if (Object(object) !== object || watchedObjects.has(object)) return;
  const properties = listKeys(object).map((key) => ({ key, ...getOwnPropertyDescriptor(object, key) }));
  watchedObjects.set(object, properties);
}

function isUnchanged(object, properties) {
  if ((object === globalThis ? listKeys(object) : ownKeys(object)).length !== properties.length) return false;
  for (const { key, get, value } of properties) {
    if (!get) {
      if (!is(object[key], value)) return false;
      continue;
    }
    // Node replaces the getter of a lazily loaded property with its value.
    const current = getOwnPropertyDescriptor(object, key);
    if (current?.get !== get && current?.value !== get.call(object)) return false;
  }
  return true;
}

function describeProcessState() {
  return stringify([process.env, process.cwd(), process.getActiveResourcesInfo().filter(isPendingWork)]);
}

const isPendingWork = (resource) => resource !== "Immediate" && resource !== "CloseReq";

// TypeScript removes an import that only types use, and Node's type stripping does not.
function stripTypes(source) {
  const code = stripTypeScriptTypes(source);
  const body = code.replace(NAMED_IMPORT, "").replace(/^\s*(\/\/|\/?\*).*$/gm, "");
  const identifiers = new Set(body.match(/[\p{ID_Continue}$]+/gu));
  return code.replace(NAMED_IMPORT, (statement, list, specifier) => {
    if (/\/[/*]/.test(list)) return statement;
    const used = list.split(",").filter((binding) => identifiers.has(binding.trim().split(/\s+/).at(-1)));
    return used.length ? `import {${used}} from ${specifier};` : "";
  });
}

// TypeScript projects omit the extension of a relative import, or write `.js` for a `.ts` file.
function resolveWithSuffixes(specifier, context, nextResolve) {
  try {
    return nextResolve(specifier, context);
  } catch (error) {
    if (!specifier.startsWith(".") || !context.parentURL) throw error;
    const candidates = IMPORT_SUFFIXES.map((suffix) => specifier.replace(/\.js$/, "") + suffix);
    const match = candidates.find((candidate) => fs.existsSync(new URL(candidate, context.parentURL)));
    if (!match) throw error;
    return nextResolve(match, context);
  }
}

const hooks = {
  resolve(specifier, context, nextResolve) {
    const resolved = resolveWithSuffixes(specifier, context, nextResolve);
    const { url } = resolved;
    if (url.startsWith("node:") && url !== "node:process") watchObject(process.getBuiltinModule(url));
    if (!url.startsWith("file:") || !isUserFile(url) || ![...context.conditions].includes("import")) return resolved;
    return { ...resolved, url: `${url}${url.includes("?") ? "&" : "?"}call=${callIndex}` };
  },
  load(url, context, nextLoad) {
    if (!url.startsWith("file:") || !isUserFile(url)) return nextLoad(url, context);
    // Detecting the format and stripping types cost more than the rest of a call.
    const path = fileURLToPath(url);
    const text = fs.readFileSync(path, "utf8");
    if (loadedModules.get(path)?.text !== text) {
      const loaded = nextLoad(url, context);
      if (!["module", "module-typescript"].includes(loaded.format)) return loaded;
      loadedModules.set(path, { text, source: loaded.format === "module" ? text : stripTypes(text) });
    }
    return { format: "module", source: loadedModules.get(path).source, shortCircuit: true };
  },
};

exports.loadModule = async (file) => {
  if (commonJsFiles.has(file)) return { default: require(file) };
  const loaded = await import(pathToFileURL(file).href);
  // `require` is faster than `import`, and its module can be garbage collected.
  if ("module.exports" in loaded) commonJsFiles.add(file);
  return loaded;
};

exports.recordInitialState = () => {
  registerHooks(hooks);
  for (const name of [...vm.runInNewContext("Object.getOwnPropertyNames(globalThis)"), "Buffer", "URL"]) {
    watchObject(globalThis[name]);
    watchObject(globalThis[name]?.prototype);
  }
  initialModules = new Set(Object.keys(require.cache));
  initialState = describeProcessState();
};

// Unload the user's modules, and return whether the process is in its initial state.
exports.resetState = () => {
  callIndex += 1;
  module.children.length = 0;
  for (const [object, properties] of watchedObjects) {
    if (!isUnchanged(object, properties)) return false;
  }
  for (const [file, { exports }] of Object.entries(require.cache)) {
    if (initialModules.has(file) || !isUserFile(file)) continue;
    if (isModuleNamespaceObject(exports)) return false; // `require` of an ES module always reuses it.
    delete require.cache[file];
  }
  const hasFreeMemory = callIndex % 100 !== 0 || process.memoryUsage().heapUsed < MAX_HEAP_BYTES;
  return hasFreeMemory && describeProcessState() === initialState;
};
