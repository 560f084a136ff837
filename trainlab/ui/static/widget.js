// The browser's side of trainlab.ui.views.View. It follows blocks.js in one module.

const decoder = new TextDecoder();
const shared = (window.trainlabShared ??= {});
shared.plotly ??= new Promise((resolve) => (shared.resolve = resolve));

function install(source) {
  if (shared.installed) return;
  shared.installed = true;
  const module = { exports: {} }, theirs = window.Plotly;
  new Function("module", "exports", "define", decoder.decode(source))(module, module.exports, undefined);
  window.Plotly = theirs;
  shared.resolve(module.exports);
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
