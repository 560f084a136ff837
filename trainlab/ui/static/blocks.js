// Draws the blocks that trainlab.ui.pages describes, in a widget and in a page alike.
// Only an "html" block is markup; every other string goes in through textContent.

function add(parent, tag, className = "", text = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text;
  return parent.appendChild(node);
}

function html(root) {
  return {
    update(block) {
      const open = root.querySelector("details")?.open, scrolled = root.querySelector("pre")?.scrollTop;
      root.innerHTML = block.html;
      if (open) root.querySelector("details")?.setAttribute("open", "");
      if (scrolled) root.querySelector("pre")?.scrollTo(0, scrolled);
    },
  };
}

function charts(root, host) {
  root.className = "tl-charts";
  const panels = new Map();
  let latest, Plotly, timer, occasion, width, held = false, gone = false, restUntil = 0;
  const release = () => { held = false; schedule(); };
  const released = () => held && setTimeout(release, 50);
  root.addEventListener("pointerdown", () => (held = true), true); // a redraw would end a drag or swallow a click
  for (const name of ["pointerup", "pointercancel"]) window.addEventListener(name, released, true);
  const sizes = new ResizeObserver(schedule);
  sizes.observe(root);
  document.addEventListener("visibilitychange", schedule);
  const sight = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) target.outOfSight = !isIntersecting;
    schedule();
  });

  // The browser may share its cores with training. So while a block's `occasion` stays the same and only its data
  // grows, one chart is redrawn at a time, if it is in sight, and then the browser rests for much longer than it worked.
  function schedule() {
    const urgent = !latest?.occasion || latest.occasion !== occasion || width !== root.clientWidth;
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (held || gone || !Plotly || !root.clientWidth || document.hidden) return;
      const started = performance.now();
      [occasion, width] = [latest.occasion, root.clientWidth];
      if (!draw(urgent)) return;
      restUntil = performance.now() + Math.min(30 * (performance.now() - started), panels.size > 1 ? 2000 : 1000);
      schedule();
    }, urgent ? 0 : restUntil - performance.now());
  }

  function listen(plot, key) {
    plot.on("plotly_click", ({ points: [point] }) => {
      if (point.customdata !== undefined)
        host.send({ event: "point", key, trace: point.data.meta ?? "", value: point.customdata });
    });
    plot.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) host.send({ event: "zoom", range: null });
      else if ("xaxis.range[0]" in change || "xaxis.range[1]" in change)
        host.send({ event: "zoom", range: plot.layout.xaxis.range });
    });
  }

  function draw(all) {
    const keys = latest.figures.map((figure) => figure.key);
    for (const [key, panel] of panels)
      if (!keys.includes(key)) { Plotly.purge(panel.plot); sight.unobserve(panel.box); panel.box.remove(); panels.delete(key); }
    latest.figures.forEach((figure, place) => {
      if (!panels.has(figure.key)) {
        const box = add(root, "div");
        box.dataset.key = figure.key;
        sight.observe(box);
        panels.set(figure.key, { box, title: add(box, "div", "tl-chart-title"), plot: add(box, "div"), at: 0 });
      }
      const { box, title } = panels.get(figure.key);
      box.className = figure.wide ? "tl-chart tl-wide" : "tl-chart";
      box.style.order = place;
      const whole = `${figure.title} ${figure.note ?? ""}`;
      if (title.title === whole) return;
      title.title = whole;
      title.textContent = figure.title;
      add(title, "span", "tl-quiet", figure.note ?? "");
    });
    const stale = latest.figures.flatMap((figure) => {
      const panel = panels.get(figure.key), width = panel.box.clientWidth;
      if (panel.box.outOfSight && panel.width === width) return [];
      const text = JSON.stringify([figure.data, figure.layout, width]);
      return text === panel.text ? [] : [{ panel, text, first: !panel.text }];
    });
    stale.sort((one, other) => one.panel.at - other.panel.at);
    for (const { panel, text, first } of stale.filter(({ first }, place) => all || first || !place)) {
      const [data, layout, width] = JSON.parse(text); // plotly writes into what it is given
      Object.assign(panel, { text, width, at: performance.now() });
      const config = {
        displaylogo: false, typesetMath: false, doubleClick: "autosize", showTips: false,
        modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
      };
      if (layout.scene) delete config.modeBarButtons;
      Plotly.react(panel.plot, data, { ...layout, width }, config);
      if (first) listen(panel.plot, panel.box.dataset.key);
    }
    return stale.length;
  }

  return {
    update(block) {
      latest = block;
      if (Plotly) schedule();
      else host.plotly().then((library) => { Plotly = library; schedule(); });
    },
    remove() {
      gone = true;
      sizes.disconnect();
      sight.disconnect();
      document.removeEventListener("visibilitychange", schedule);
      for (const name of ["pointerup", "pointercancel"]) window.removeEventListener(name, released, true);
      for (const panel of panels.values()) Plotly.purge(panel.plot);
    },
  };
}

function player(root) {
  root.className = "tl-player";
  root.tabIndex = 0;
  let block, cards = [], role = null, position = 0, playing = false;
  const current = () => cards.find((card) => card.role === role);
  const now = () => (playing && current()?.audio.readyState ? current().audio.currentTime : position);

  function paint() {
    for (const card of cards) {
      const on = playing && card.role === role;
      card.box.classList.toggle("tl-playing", on);
      const words = `${on ? "Pause" : "Play"} ${card.role}`;
      if (card.button.textContent !== words) card.button.textContent = words;
      card.cursor.style.left = `${Math.min(100, (100 * now()) / block.seconds)}%`;
    }
  }
  function follow() {
    paint();
    if (playing) requestAnimationFrame(follow);
  }
  function halt() {
    position = now();
    playing = false;
    for (const card of cards) card.audio.pause();
    paint();
  }
  function play(wanted, from) {
    window.dispatchEvent(new Event("trainlab-play")); // halts every player, this one too
    [role, position, playing] = [wanted, from ?? position, true];
    const { audio } = current();
    audio.currentTime = position;
    audio.play().catch((error) => error.name === "AbortError" || halt());
    follow();
  }
  const toggle = (wanted) => (playing && wanted === role ? halt() : play(wanted));
  window.addEventListener("trainlab-play", halt);
  const sight = new ResizeObserver(() => root.clientWidth || (playing && halt())); // its tab has been left
  sight.observe(root);
  root.addEventListener("keydown", (event) => {
    const card = cards[Number(event.key) - 1];
    if (card) { toggle(card.role); event.stopPropagation(); }
  });
  root.dataset.lmSuppressShortcuts = "true"; // in JupyterLab a digit would turn the cell into a heading

  function card(row, clip) {
    const box = add(row, "div", "tl-clip"), button = add(box, "button", "tl-button");
    box.dataset.role = clip.role;
    const picture = add(box, "div", "tl-picture"), audio = add(box, "audio");
    Object.assign(add(picture, "img", "tl-wave"), { src: clip.wave, alt: "waveform" });
    const spectrum = add(picture, "div", "tl-spectrum");
    const image = Object.assign(add(spectrum, "img"), { src: clip.spectrogram, alt: "spectrogram" });
    for (const node of [image, picture.firstChild]) node.style.width = `${(100 * clip.seconds) / block.seconds}%`;
    image.style.height = `${(100 * clip.top) / block.top}%`;
    for (const [at, label] of block.frequencies) add(spectrum, "span", "", label).style.bottom = `${100 * at}%`;
    for (const [from, to] of clip.marks)
      Object.assign(add(picture, "div", "tl-mark").style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
    const axis = add(box, "div", "tl-axis");
    for (const [at, label] of block.times) add(axis, "span", "", label).style.left = `${100 * at}%`;
    const scores = add(box, "div", "tl-scores");
    for (const score of clip.scores.split(" · ")) add(scores, "span", "", score);
    for (const flag of clip.flags) add(box, "div", "tl-flag", flag);
    audio.src = clip.sound;
    audio.onended = () => { halt(); position = 0; paint(); };
    button.onclick = () => toggle(clip.role);
    picture.onclick = (event) => {
      const { left, width } = picture.getBoundingClientRect();
      play(clip.role, (block.seconds * (event.clientX - left)) / width);
    };
    return { role: clip.role, box, button, audio, cursor: add(picture, "div", "tl-cursor") };
  }

  return {
    update(next) {
      const same = block?.item === next.item, goOn = playing && same;
      const focused = cards.find((card) => card.button === document.activeElement)?.role;
      if (focused) root.focus({ preventScroll: true });
      halt();
      block = next;
      if (!same) position = 0;
      root.replaceChildren();
      const row = add(root, "div", "tl-clips");
      cards = block.clips.map((clip) => card(row, clip));
      const legend = add(root, "div", "tl-legend tl-quiet");
      add(legend, "span", "", block.scale[0]);
      add(legend, "span", "tl-colours").style.background = `linear-gradient(to right, ${block.colours})`;
      add(legend, "span", "", block.scale[1]);
      add(legend, "span", "", block.note);
      cards.find((card) => card.role === focused)?.button.focus({ preventScroll: true });
      if (goOn && current()) play(role);
      else paint();
    },
    remove() {
      halt();
      sight.disconnect();
      window.removeEventListener("trainlab-play", halt);
    },
  };
}

function table(root, host) {
  root.className = "tl-paged";
  return {
    update(block) {
      root.replaceChildren();
      const grid = add(root, "table", "tl-table"), head = add(add(grid, "thead"), "tr"), body = add(grid, "tbody");
      block.columns.forEach((name, column) => {
        const sorted = block.sorted === column, cell = add(head, "th", block.numeric[column] ? "tl-number" : "");
        if (sorted) cell.ariaSort = block.descending ? "descending" : "ascending";
        const button = add(cell, "button", "", name + (sorted ? (block.descending ? " ↓" : " ↑") : ""));
        button.onclick = () => host.send({ event: "sort", column });
      });
      for (const [row, cells] of block.rows) {
        const line = add(body, "tr", row === block.selected ? "tl-selected" : "");
        cells.forEach((text, column) => add(line, "td", block.numeric[column] ? "tl-number" : "", text));
        line.tabIndex = 0;
        line.onclick = () => host.send({ event: "select", row });
        line.onkeydown = (event) => event.key === "Enter" && line.click();
      }
      if (block.pages < 2) return;
      const foot = add(root, "div", "tl-legend");
      for (const [words, page] of [["Previous", block.page - 1], ["Next", block.page + 1]]) {
        const button = add(foot, "button", "tl-button", words);
        button.disabled = page < 0 || page >= block.pages;
        button.onclick = () => host.send({ event: "page", page });
      }
      add(foot, "span", "tl-quiet", block.place);
    },
  };
}

function tabs(root, host) {
  root.className = "tl-tabs";
  root.role = "tablist";
  return {
    update(block) {
      block.tabs.forEach(([title, label], at) => {
        const button = root.children[at] ?? add(root, "button");
        Object.assign(button, { role: "tab", textContent: label, ariaSelected: title === block.selected });
        button.onclick = () => host.send({ event: "tab", title });
      });
      while (root.children.length > block.tabs.length) root.lastChild.remove();
    },
  };
}

// Takes a review's keys while the focus is anywhere in its pane. Space and P play the sample and its partner.
function keys(root, host) {
  root.className = "tl-quiet tl-keys";
  root.tabIndex = 0;
  let block;
  const pane = () => root.closest(".tl-review");
  const inside = (event) => pane()?.contains(event.target) && !event.target.closest("input, select, textarea");
  function pressed(event) {
    if (!inside(event) || event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key, side = [" ", "p"].indexOf(key);
    if (key === " " && event.target.closest("button")) return;
    if (side >= 0) pane().querySelectorAll(".tl-sample")[side]?.querySelector(".tl-player .tl-button")?.click();
    else if (!block.keys.includes(key)) return;
    else if (!event.repeat || key.startsWith("Arrow")) host.send({ event: "key", key });
    event.preventDefault();
    event.stopPropagation();
    root.focus({ preventScroll: true });
  }
  // A table is drawn anew when a row is chosen, which would lose the focus.
  const clicked = (event) => inside(event) && event.target.closest("tbody") && root.focus({ preventScroll: true });
  window.addEventListener("keydown", pressed, true);
  window.addEventListener("click", clicked, true);
  return {
    update(next) {
      block = next;
      root.textContent = block.hint;
    },
    remove() {
      window.removeEventListener("keydown", pressed, true);
      window.removeEventListener("click", clicked, true);
    },
  };
}

// A confusion matrix, with a button in each cell that has samples.
function matrix(root, host) {
  root.className = "tl-scroll";
  return {
    update(block) {
      root.replaceChildren();
      const grid = add(root, "table", "tl-matrix"), head = add(grid, "tr");
      add(head, "th", "tl-quiet", "labelled ↓  predicted →");
      for (const name of block.names) add(add(head, "th", "tl-upright"), "span", "", name);
      block.counts.forEach((counts, label) => {
        const line = add(grid, "tr");
        add(line, "th", "", block.names[label]);
        counts.forEach((count, predicted) => {
          const cell = add(line, "td");
          if (!count) return;
          const button = add(cell, "button", "", count), share = 15 + (60 * count) / block.totals[label];
          button.style.background = `color-mix(in srgb, var(--tl-${label === predicted ? "accent" : "bad"}) ${share}%, transparent)`;
          button.title = `${count} labelled ${block.names[label]} and predicted ${block.names[predicted]}`;
          button.onclick = () => host.send({ event: "cell", label, predicted });
        });
      });
    },
  };
}

// Says at the top of a panel when its kernel has gone: JupyterLab has disconnected it, or a live run's pulse has stopped.
function pulse(root) {
  const PATIENCE = 8; // looks, a second apart. They are counted, so that a page that was asleep gets time to catch up.
  let heard = new Date(), live = false, missed = 0;
  function look() {
    const panel = root.closest(".tl-panel"), cut = panel?.classList.contains("jupyter-widgets-disconnected");
    const lost = cut || (live && missed++ >= PATIENCE);
    if (!live && !cut) heard = new Date();
    panel?.classList.toggle("tl-lost", lost);
    root.className = lost ? "tl-banner" : "tl-hidden";
    const words = `This page has not heard from its kernel since ${heard.toLocaleString()}, so what follows may be out of `
      + "date. If the kernel has restarted or died, run the cells again: a run with a run_dir resumes from its latest "
      + "checkpoint. If the connection has dropped, reload the page.";
    if (root.textContent !== (lost ? words : "")) root.textContent = lost ? words : "";
  }
  const timer = setInterval(look, 1000);
  return {
    update(block) {
      [heard, live, missed] = [new Date(), Boolean(block.live), 0];
      look();
    },
    remove: () => clearInterval(timer),
  };
}

// Keeps `root` showing a list of blocks. `host.send` takes the user's actions, and `host.plotly` promises plotly.js.
function mount(root, host) {
  const kinds = { html, charts, player, table, tabs, keys, matrix, pulse }, slots = [];
  const drop = (from) => slots.splice(from).forEach((slot) => { slot.view.remove?.(); slot.node.remove(); });
  root.classList.add("tl-blocks");
  return (blocks) => {
    blocks.forEach((block, at) => {
      if (slots[at]?.type !== block.type) {
        drop(at);
        const node = add(root, "div");
        slots.push({ type: block.type, node, view: kinds[block.type](node, host) });
      }
      const text = JSON.stringify(block);
      if (text !== slots[at].text) slots[at].view.update(block);
      slots[at].text = text;
    });
    drop(blocks.length);
  };
}
