"""The review page's markup. It is in a Python file, because a Flower bundle cannot carry HTML."""

TEMPLATE = r"""
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline';
          script-src 'nonce-{{ nonce }}'">
<title>Labels to check at {{ site }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 66rem; margin: 0 auto 3rem; padding: 0 1rem }
header { position: sticky; top: 0; background: #fff; border-bottom: 1px solid #dde2ea;
         display: flex; gap: 1rem; align-items: center; justify-content: space-between }
h1 { font-size: 1.3rem; overflow-wrap: anywhere } p { margin: .4rem 0 }
article { display: flex; flex-wrap: wrap; gap: 1rem; padding: 1rem .5rem;
          border-bottom: 1px solid #dde2ea } article.changed { background: #e8f6ec }
.facts { flex: 1 1 16rem; min-width: 0; overflow-wrap: anywhere }
.path, figcaption { font-size: .8rem; color: #4a5568; overflow-wrap: anywhere }
figure { margin: 0; width: 160px } .like { display: flex; gap: .5rem }
.like figure { width: 104px }
img { width: 100%; aspect-ratio: 1 }
button, select { font: inherit; margin: .2rem .4rem .2rem 0 }
select { max-width: 100% } label { margin-right: .8rem; display: inline-block }
</style>
<header><h1>Labels to check at {{ site }}</h1>
{% if content.canSave %}<button id="save" disabled>No corrections yet</button>{% endif %}</header>
{% for note in notes %}<p role="alert"><strong>{{ note }}</strong></p>{% endfor %}
<p>Here are {{ content.cases | length }} of the site's {{ total }} labels, with the likeliest
mistakes first. On the right are the most similar images, with their labels. Stop once the labels
look right to you.</p>
{% if content.canSave %}<p>Save your corrections, and give the file to the next run: as
<code>data.corrections=FILE</code>, or as <code>corrections: FILE</code> in <code>site.yaml</code>.
This page holds images, so keep it private.</p>{% endif %}
<main></main><button id="more">Show more</button>
<script nonce="{{ nonce }}">
const { classes, several, canSave, cases, pictures } = {{ content | tojson }};
const corrections = new Map(), save = document.getElementById("save");
let shown = 0, unsaved = false;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
function figure(row, isLabelled) {
  const { src, label, path } = pictures[row];
  const picture = src ? element("img", { src, alt: path, title: path }) : "The file is gone.";
  return element("figure", {}, picture, element("figcaption", {}, isLabelled ? label : ""));
}
function controls(item, article) {
  const boxes = item.known.map(n => element("input", { type: "checkbox", value: classes[n] }));
  const options = [...classes.map(name => new Option(name, name)), new Option("Leave it out", "")];
  const menu = element("select", { ariaLabel: "The right label" }, ...options);
  function show(label) {
    menu.value = label;
    for (const box of boxes) box.checked = label.split("|").includes(box.value);
  }
  function choose(label) {
    show(label);
    if (label === item.label) corrections.delete(item); else corrections.set(item, label);
    article.classList.toggle("changed", corrections.has(item));
    save.disabled = !corrections.size;
    save.textContent = `Save corrections (${corrections.size})`;
    unsaved = corrections.size > 0;
  }
  show(item.label);
  menu.onchange = () => choose(menu.value);
  for (const box of boxes) {
    box.onchange = () => choose(boxes.filter(b => b.checked).map(b => b.value).join("|") || "none");
  }
  const accept = element("button", { className: "accept" }, "Take the suggestion");
  accept.onclick = () => choose(item.suggested);
  const inputs = several ? boxes.map(box => element("label", {}, box, box.value)) : [menu];
  return item.suggested === item.label ? inputs : [accept, ...inputs];
}
function card(item) {
  const article = element("article", {}), strong = text => element("strong", {}, text);
  const who = { "both": "this site's other images and the other sites",
                "this site": "this site's other images", "other sites": "the other sites" };
  const said = ["Labelled ", strong(item.label)];
  if (item.suggested !== item.label) said.push(", but looks like ", strong(item.suggested));
  const size = item.rows.length > 1 ? `, and ${item.rows.length - 1} more of its group` : "";
  const doubt = `Doubt ${Math.round(100 * item.doubt)}%`;
  article.append(
    figure(item.row, false),
    element("div", { className: "facts" },
      element("p", {}, ...said),
      element("p", {}, item.doubted_by ? `${doubt}, from ${who[item.doubted_by]}.` : `${doubt}.`),
      element("p", { className: "path" }, item.path + size),
      ...(canSave ? controls(item, article) : [])),
    element("div", { className: "like" }, ...item.like.map(row => figure(row, true))));
  return article;
}
function showMore() {
  document.querySelector("main").append(...cases.slice(shown, shown += 50).map(card));
  document.getElementById("more").hidden = shown >= cases.length;
}
function cell(text) {
  const isFormula = /^[=+\-@\t\r]/.test(text) && !/^[-+]?\d*\.?\d*$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
function download() {
  const lines = [...corrections].flatMap(([item, label]) =>
    Object.entries(item.files).map(([digest, path]) => [path, digest, label].map(cell).join(",")));
  const text = ["\ufeffpath,sha256,label", ...lines, ""].join("\n");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  element("a", { href, download: "corrections.csv" }).click();
  unsaved = false;
}
document.getElementById("more").onclick = showMore;
if (canSave) save.onclick = download;
addEventListener("beforeunload", event => { if (unsaved) event.preventDefault(); });
showMore();
</script>
</html>
"""
