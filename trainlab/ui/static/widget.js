// The browser's side of trainlab.ui.views.View. It follows blocks.js in one module.

const decoder = new TextDecoder();
const shared = (window.trainlabShared ??= {});
shared.managers ??= new WeakSet();
shared.plotly ??= new Promise((resolve) => (shared.resolve = resolve));

function install(source) {
  if (shared.installed) return;
  shared.installed = true;
  const module = { exports: {} }, theirs = window.Plotly;
  new Function("module", "exports", "define", decoder.decode(source))(module, module.exports, undefined);
  window.Plotly = theirs;
  shared.resolve(module.exports);
}

// After a reload, an output polls for its widget for two seconds. If the page is busy rebuilding the widgets when that time
// is up, JupyterLab says "model not found" although it has the model, and never tries again. So render such outputs anew.
async function renderMissed(manager) {
  if (!manager.restoredStatus) return; // then JupyterLab is still going to render them itself
  for (const { outputs } of manager.context?.model.cells ?? []) {
    for (const [index, output] of (outputs?.toJSON() ?? []).entries()) {
      const id = output.data?.["application/vnd.jupyter.widget-view+json"]?.model_id;
      if (manager.has_model(id) && !Object.keys((await manager.get_model(id)).views).length) outputs.set(index, output);
    }
  }
}

export default () => {
  let blocks = null;
  const views = new Set();
  return {
    initialize({ model }) {
      const receive = ({ content }, [buffer]) => {
        if (content === "plotly") return install(buffer);
        blocks = JSON.parse(decoder.decode(buffer));
        for (const show of views) show(blocks);
      };
      model.on("msg:custom", receive);
      model.get("layout").on("msg:custom", receive);
      const manager = model.widget_manager;
      if (manager && !shared.managers.has(manager)) {
        shared.managers.add(manager);
        setTimeout(renderMissed, 500, manager); // after the outputs' last poll
      }
    },
    render({ model, el }) {
      const plotly = () => {
        setTimeout(() => {
          if (shared.installed || Date.now() - (shared.asked ?? 0) < 10000) return;
          shared.asked = Date.now();
          model.send({ event: "plotly" });
        }, 300);
        return shared.plotly;
      };
      const show = mount(el, { send: (message) => model.send(message), plotly });
      views.add(show);
      if (blocks) show(blocks);
      else model.send({ event: "hello" }); // the page was reloaded, or was slow
      return () => { views.delete(show); show([]); };
    },
  };
};
