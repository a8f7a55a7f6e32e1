// The four plots. The server gives only totals, so each point is a difference between two samples.

import { byId } from "./dom.js";
import { PLOT_SECONDS, plot } from "./plot.js";
import { number, percent, rate } from "./units.js";

// A batch of a prompt can outlast a second, and a share needs a few requests to mean anything.
const RATE_SECONDS = 3;
const SHARE_SECONDS = 15;

const computed = (totals) => totals.prompt_tokens - totals.cached_tokens;

function speed(title, count) {
  return {
    ...plot({ title, unit: "tokens/s", format: rate }),
    seconds: RATE_SECONDS,
    value: (now, then) => (count(now) - count(then)) / (now.time - then.time),
    remark: (now) => `${number(count(now))} since the start`,
  };
}

function share(title, part, whole, nothing) {
  return {
    ...plot({ title, format: percent, top: 1 }),
    seconds: SHARE_SECONDS,
    value: (now, then) =>
      now[whole] > then[whole] ? (now[part] - then[part]) / (now[whole] - then[whole]) : null,
    remark: (now) => (now[whole] ? `${percent(now[part] / now[whole])} since the start` : nothing),
  };
}

const TRENDS = [
  speed("Generating", (totals) => totals.generated_tokens),
  speed("Reading prompts", computed),
  share("Cached share", "cached_tokens", "prompt_tokens", "No prompts yet"),
  share("Drafts accepted", "accepted_tokens", "drafted_tokens", "No drafts yet"),
];
byId("plots").append(...TRENDS.map((trend) => trend.figure));

let samples = [];

export function addSample(status) {
  const time = status.uptime_seconds;
  const recent = (sample) =>
    sample.started === status.started && time - sample.time <= PLOT_SECONDS + SHARE_SECONDS;
  samples = [...samples.filter(recent), { ...status.totals, time, started: status.started }];
}

export function drawTrends() {
  const latest = samples[samples.length - 1];
  for (const trend of TRENDS) {
    const points = samples.slice(1).map((now, before) => {
      const first = samples.findIndex((sample) => now.time - sample.time <= trend.seconds);
      return {
        age: latest.time - now.time,
        value: trend.value(now, samples[Math.min(first, before)]),
      };
    });
    trend.draw(
      points.filter((point) => point.age <= PLOT_SECONDS),
      trend.remark(latest),
    );
  }
}
