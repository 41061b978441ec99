// The server draws everything. This keeps the page current, and links its pictures to its table.
"use strict";

const POLL_MILLISECONDS = 2000, READING_MILLISECONDS = 300, TIMEOUT_MILLISECONDS = 30000;
const page = document.getElementById("page"), tip = document.getElementById("tip");
let timer, shown, requests = 0, drag = null, dragEndedAt = 0;

// Make `old` equal to `fresh` by changing only what differs, so that focus, scrolling and input are kept.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const id = (node) => node.getAttribute?.("id") ?? null;
  const wanted = [...fresh.childNodes], ids = new Set(wanted.map(id)), byId = new Map(), others = [];
  for (const child of [...old.childNodes]) {
    if (id(child) === null) others.push(child);
    else if (ids.has(id(child))) byId.set(id(child), child);
    else child.remove();
  }
  let place = old.firstChild, taken = 0;
  for (const child of wanted) {
    let kept = id(child) === null ? others[taken++] : byId.get(id(child));
    if (kept?.nodeName === child.nodeName && kept.type === child.type) {
      patch(kept, child);
    } else {
      if (kept && kept === place) place = place.nextSibling;
      kept?.remove();
      kept = child;
    }
    // Moving an element would take the focus from it, so the text before it gives way.
    while (kept.parentNode === old && place !== kept && place.nodeType === Node.TEXT_NODE) {
      place = place.nextSibling;
      place.previousSibling.remove();
    }
    if (kept === place) place = place.nextSibling;
    else old.insertBefore(kept, place);
  }
  for (const child of others.slice(taken)) child.remove();
}

function schedule() {
  clearTimeout(timer);
  const wait = page.querySelector("[aria-busy]") ? READING_MILLISECONDS : POLL_MILLISECONDS;
  timer = setTimeout(() => (document.hidden || drag ? schedule() : refresh()), wait);
}

function showConnection(lost) {
  const status = document.getElementById("connection"), words = lost ? "no connection" : "live";
  if (status.textContent !== words) status.textContent = words;
  status.classList.toggle("lost", lost);
}

async function refresh() {
  clearTimeout(timer);
  const request = ++requests;
  let text;
  try {
    const address = location.origin + location.pathname + location.search;
    text = await (await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) })).text();
  } catch {
    text = "";
  }
  if (request !== requests) return;
  if (text !== shown && !drag) {
    const fresh = new DOMParser().parseFromString(text, "text/html"), main = fresh.getElementById("page");
    showConnection(!main);
    if (main) {
      main.querySelectorAll("noscript").forEach((one) => one.remove());
      patch(page, main);
      document.title = fresh.title;
    }
    shown = text;
  }
  schedule();
}

// Filters, sorting and paging change the address without loading the page anew.
function go(query) {
  history.pushState(null, "", location.origin + location.pathname + (query === "?" ? "" : query));
  tip.hidden = true;
  return refresh();
}

document.addEventListener("click", (event) => {
  if (event.timeStamp - dragEndedAt < 100) return event.preventDefault();
  const href = event.target.closest("a")?.getAttribute("href");
  if (href?.startsWith("?") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(href);
  }
  for (const open of page.querySelectorAll(".confirm[open]")) open.open = open.contains(event.target);
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches(".filters")) return;
  event.preventDefault();
  await go(`?${new URLSearchParams(new FormData(form))}`);
  form.querySelector("[name=value]")?.form.reset();
});

document.addEventListener("keydown", (event) => {
  const open = page.querySelector(".confirm[open]");
  if (event.key === "Escape" && open) {
    open.open = false;
    open.querySelector("summary").focus();
  }
});

// Pointing at an evaluation, in a picture or a table, marks it in all of them.
function mark(event) {
  const target = event.target.closest("[data-id]"), id = target?.dataset.id;
  for (const one of page.querySelectorAll(".lit")) one.classList.remove("lit");
  if (id) for (const one of page.querySelectorAll(`[data-id="${CSS.escape(id)}"]`)) one.classList.add("lit");
  const title = target?.querySelector(":scope > title");
  if (title) {
    target.dataset.tip = title.textContent; // the browser's own tip would come late, and on top of this one
    title.remove();
  }
  tip.hidden = !target?.dataset.tip || Boolean(drag);
  if (tip.hidden) return;
  tip.textContent = target.dataset.tip;
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
}
document.addEventListener("pointerover", mark);
document.addEventListener("focusin", mark);

// Dragging across a picture sets filters. Places run from 0 to 1, rightwards and upwards.
function placeOf(event, plot) {
  const box = plot.getBoundingClientRect(), within = (share) => Math.min(Math.max(share, 0), 1);
  return { x: within((event.clientX - box.left) / box.width), y: within((box.bottom - event.clientY) / box.height) };
}

function draggedRanges(event) {
  const { brush, from, plot } = drag, to = placeOf(event, plot);
  const ends = (side) => [Math.min(from[side], to[side]), Math.max(from[side], to[side])];
  if (!brush.axes) return { x: ends("x"), y: ends("y"), scales: brush };
  const axis = brush.axes.reduce((a, b) => (Math.abs(a.at - from.x) <= Math.abs(b.at - from.x) ? a : b));
  return { x: [axis.at - 0.01, axis.at + 0.01], y: ends("y"), scales: { y: axis } };
}

function tokensWithin(scale, [low, high]) {
  if (scale.tokens) return scale.tokens.filter(([at]) => low <= at && at <= high).map(([, token]) => token);
  const value = (at) => {
    const linear = scale.low + at * (scale.high - scale.low);
    return scale.log ? 10 ** linear : linear;
  };
  const decimals = 2 - Math.floor(Math.log10(scale.log ? value(low) : value(high) - value(low)));
  const rounded = (at) => Number(value(at).toFixed(Math.min(Math.max(decimals, 0), 100)));
  return [`${rounded(low)}..${rounded(high)}`];
}

document.addEventListener("pointerdown", (event) => {
  const plot = event.target.closest("[data-brush]");
  if (!plot || event.button || event.pointerType === "touch") return;
  event.preventDefault();
  drag = { plot, brush: JSON.parse(plot.dataset.brush), from: placeOf(event, plot), start: event };
});
document.addEventListener("dragstart", (event) => drag && event.preventDefault());

document.addEventListener("pointermove", (event) => {
  if (!drag || Math.hypot(event.clientX - drag.start.clientX, event.clientY - drag.start.clientY) < 6) return;
  drag.box ??= drag.plot.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "rect"));
  const { x, y } = draggedRanges(event), sides = { x: x[0], y: 1 - y[1], width: x[1] - x[0], height: y[1] - y[0] };
  drag.box.setAttribute("class", "dragged");
  for (const [name, share] of Object.entries(sides)) drag.box.setAttribute(name, `${100 * share}%`);
});

function endDrag(event) {
  const ranges = drag?.box && event.type === "pointerup" && draggedRanges(event);
  drag?.box?.remove();
  drag = null;
  if (!ranges) return;
  dragEndedAt = event.timeStamp;
  const query = new URLSearchParams(location.search);
  query.delete("page");
  for (const [side, scale] of Object.entries(ranges.scales)) {
    query.delete(scale.key);
    for (const token of tokensWithin(scale, ranges[side])) query.append(scale.key, token);
  }
  go(`?${query}`);
}
document.addEventListener("pointerup", endDrag);
document.addEventListener("pointercancel", endDrag);

addEventListener("popstate", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
showConnection(false);
schedule();
