// Fills the page, and keeps track of the chosen device and moment.
"use strict";

const TOPICS = {
  comparison: "Change",
  failure: "Failure",
  cut_short: "Incomplete",
  peak: "Peak",
  growth: "Growth",
  surge: "Surge",
  spilling: "Spilling",
  collections: "Garbage",
  waste: "Waste",
  ranks: "Ranks",
};

let timeline = null;
let wantsTime = true;

const peakOf = (device) => device.moments.find(({ reason }) => reason === "peak");

function chooseMoment(moment) {
  const { device } = timeline;
  timeline.choose(moment);
  showMoment(device, moment);
  $("#earlier").disabled = moment === device.moments[0];
  $("#later").disabled = moment === device.moments.at(-1);
}

function chooseDevice(device, moment = peakOf(device)) {
  const { extent, command, hasClock } = report.inputs[device.input];
  $("#extent").textContent = [command, extent].filter(Boolean).join(" · ");
  $("#timeline").hidden = $("#moment").hidden = false;
  $("#timeline-title").textContent = `Memory over time: ${device.label}`;
  $("#axis").hidden = !hasClock;
  $("#axis").textContent = wantsTime ? "By event" : "By time";
  $("#holders").hidden = !device.holders.length;
  $("#holders div").replaceChildren(holdersTable(device.holders));
  [...$("#devices div").children].forEach((card, index) =>
    card.setAttribute("aria-pressed", report.devices[index] === device),
  );
  timeline?.plot.destroy();
  timeline = new Timeline(device, wantsTime, chooseMoment);
  chooseMoment(moment);
}

function findingRow(finding) {
  const device = report.devices[finding.device];
  const moment = device?.moments.find(({ event }) => event === finding.event);
  const show = moment && element("button", "", "Show");
  show?.addEventListener("click", () => {
    chooseDevice(device, moment);
    $("#timeline").scrollIntoView();
  });
  const details = failureDetails(finding);
  const body = element(
    "div",
    "",
    element("p", "", finding.text),
    finding.remedy && element("p", "remedy", element("b", "", "Try: "), `${finding.remedy}.`),
    details.length && element("details", "", element("summary", "quiet", "Message and holders"), ...details),
  );
  return element("div", "finding", element("span", `topic ${finding.topic}`, TOPICS[finding.topic]), body, show);
}

function differenceTable([title, differences]) {
  const change = (bytes) => (bytes ? `${bytes < 0 ? "−" : "+"}${size(Math.abs(bytes))}` : "0");
  const rows = differences.map(({ name, before_bytes: before, after_bytes: after }) => [
    name,
    size(before),
    size(after),
    change(after - before),
  ]);
  return table([title, "Before", "After", "Change"], rows, 1);
}

function deviceCard(device) {
  const peaks = [`${size(device.peakLive)} live`, device.peakReserved && `${size(device.peakReserved)} reserved`];
  const card = element(
    "button",
    "",
    element("b", "", device.label),
    element("canvas"),
    element("span", "quiet", peaks.filter(Boolean).join(" · ")),
    device.failureCount && element("span", "failed", counted(device.failureCount, "failure")),
  );
  card.addEventListener("click", () => chooseDevice(device));
  return card;
}

// Canvases know nothing of styles or layout, so they are drawn again when either changes.
function repaint() {
  const ceiling = Math.max(...report.devices.map(highest));
  const canvases = document.querySelectorAll("#devices canvas");
  canvases.forEach((canvas, index) => sketch(canvas, report.devices[index], wantsTime, ceiling));
  if (!timeline) return;
  const { device, chosen, range } = timeline;
  chooseDevice(device, chosen);
  timeline.plot.setScale("x", range);
}

function switchAxis() {
  wantsTime = !wantsTime;
  repaint();
  timeline.show(0, Infinity);
}

function setDark(isDark) {
  document.documentElement.classList.toggle("dark", isDark);
  repaint();
}

function fill() {
  document.title = `${report.title} · elbowroom report`;
  $("#title").textContent = report.title;
  const total = ([name, text]) => element("div", "", element("b", "", text), element("span", "quiet", name));
  $("#totals").append(...report.totals.map(total));
  $("#findings").append(...report.findings.map(findingRow));
  $("#notes").append(...report.notes.map((note) => element("p", "", note)));
  $("#comparison").hidden = !report.comparison;
  $("#comparison div").append(...(report.comparison ?? []).filter(([, rows]) => rows.length).map(differenceTable));
  $("#devices").hidden = report.devices.length < 2;
  if (report.devices.length > 1) $("#devices div").append(...report.devices.map(deviceCard));
}

function listen(systemIsDark) {
  const move = (by) => chooseMoment(timeline.device.moments[timeline.device.moments.indexOf(timeline.chosen) + by]);
  const actions = {
    theme: () => setDark(!document.documentElement.classList.contains("dark")),
    axis: switchAxis,
    "zoom-in": () => timeline.zoom(1 / 4),
    "zoom-out": () => timeline.zoom(4),
    "zoom-all": () => timeline.zoom(Infinity),
    earlier: () => move(-1),
    later: () => move(1),
    "to-peak": () => chooseMoment(peakOf(timeline.device)),
  };
  for (const [id, action] of Object.entries(actions)) $(`#${id}`).addEventListener("click", action);
  systemIsDark.addEventListener("change", (query) => setDark(query.matches));
  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    requestAnimationFrame(repaint);
  }).observe(document.body);
}

// Series arrive as differences.
for (const device of report.devices) {
  for (const name of ["events", "micros", ...SERIES]) {
    let total = 0;
    device[name] = device[name]?.map((difference) => (total += difference));
  }
}
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const main = report.devices[report.main ?? 0];
if (main) wantsTime = !isCrowdedInTime(main);
fill();
listen(systemIsDark);
setDark(systemIsDark.matches);
if (main) chooseDevice(main);
