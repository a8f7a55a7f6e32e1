// Where the weights and the KV cache are.

import { byId, element } from "./dom.js";
import { number, percent, size } from "./units.js";

// Each fact is [name, text], or with a share of its room as a third; or false, to leave it out.
function showFacts(list, facts) {
  const rows = facts
    .filter(Boolean)
    .flatMap(([name, text, value]) => [
      element("dt", {}, name),
      element(
        "dd",
        {},
        text,
        value !== undefined && element("progress", { value, ariaLabel: name }),
      ),
    ]);
  const fresh = element("dl", { id: list.id }, ...rows);
  if (!fresh.isEqualNode(list)) list.replaceWith(fresh);
}

export function showMemory({ device, weights, cache, drafter }) {
  const all = weights.gpu_bytes + weights.host_bytes + weights.mapped_bytes + weights.disk_bytes;
  const place = (name, bytes) => bytes > 0 && [name, size(bytes), bytes / all];
  showFacts(byId("weights"), [
    ["Device", device.name],
    place("On the GPU", weights.gpu_bytes),
    place("In RAM", weights.host_bytes),
    place("Mapped from the files", weights.mapped_bytes),
    place("Left on disk", weights.disk_bytes),
    weights.host_expert_share > 0 && ["Experts not on the GPU", percent(weights.host_expert_share)],
    ["Drafter", drafter ?? "None"],
  ]);

  const room = cache.used_tokens + cache.cached_tokens + cache.free_tokens;
  const tokens = (name, count) => [name, `${number(count)} tokens`, count / room];
  showFacts(byId("cache"), [
    ["On the device", `${size(cache.device_bytes)}, for ${number(room)} tokens`],
    tokens("In use", cache.used_tokens),
    tokens("Kept for reuse", cache.cached_tokens),
    cache.ram_bytes > 0 && ["Saved in RAM", size(cache.ram_bytes)],
    cache.disk_bytes > 0 && ["Saved on disk", size(cache.disk_bytes)],
  ]);
}
