// Settings for coding agents, filled in for this server. They never hold the key itself.

import { codeBlock } from "./code.js";
import { byId } from "./dom.js";

const KEY = "RORQUAL_API_KEY";
const LONGEST_OUTPUT = 32000;

const inShell = (text) => (/^[\w.:/-]+$/.test(text) ? text : `'${text.replace(/'/g, "'\\''")}'`);
const inToml = JSON.stringify; // TOML's basic strings take JSON's escapes

function claudeCode({ address, model, context, needsKey }) {
  return [
    `export ANTHROPIC_BASE_URL=${inShell(address)}`,
    `export ANTHROPIC_AUTH_TOKEN=${needsKey ? `"$${KEY}"` : "none"}`,
    `export ANTHROPIC_MODEL=${inShell(model)}`,
    `export CLAUDE_CODE_MAX_CONTEXT_TOKENS=${context}`,
    "export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
  ].join("\n");
}

function codex({ address, model, context, needsKey }) {
  return [
    `model = ${inToml(model)}`,
    'model_provider = "rorqual"',
    `model_context_window = ${context}`,
    "",
    "[model_providers.rorqual]",
    'name = "Rorqual"',
    `base_url = ${inToml(`${address}/v1`)}`,
    'wire_api = "responses"',
    ...(needsKey ? [`env_key = "${KEY}"`] : []),
  ].join("\n");
}

function opencode({ address, model, context, needsKey }) {
  const output = Math.min(LONGEST_OUTPUT, Math.floor(context / 4));
  const rorqual = {
    npm: "@ai-sdk/openai-compatible",
    options: { baseURL: `${address}/v1`, apiKey: needsKey ? `{env:${KEY}}` : "none" },
    models: { [model]: { reasoning: true, limit: { context, output } } },
  };
  return JSON.stringify({ model: `rorqual/${model}`, provider: { rorqual } }, null, 2);
}

export function showClients({ model, context, needs_key: needsKey }) {
  const server = { address: new URL(".", location).href.slice(0, -1), model, context, needsKey };
  byId("clients").replaceChildren(
    codeBlock(claudeCode(server), "bash", "Claude Code, in your shell"),
    codeBlock(codex(server), "toml", "Codex, in ~/.codex/config.toml"),
    codeBlock(opencode(server), "json", "opencode, in opencode.json"),
  );
  byId("key-hint").hidden = !needsKey;
}
