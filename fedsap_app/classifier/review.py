"""Ranking a site's labels by how likely they are wrong, and the page for going through them."""

import base64
import io
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment
from PIL import Image
from torch import Tensor

from fedsap_app.classifier.site_images import SiteImages, labels_text, nearest
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_secret
from fedsap_app.common.names import escaped
from fedsap_app.common.tensors import load_tensors
from fedsap_app.data.table import UNLABELLED, file_and_frame
from fedsap_app.prototypes.adaptation import Samples
from fedsap_app.prototypes.rules import RULED_OUT, fit_temperature, is_possible
from fedsap_app.results.folder import OTHERS_SCORES
from fedsap_app.training.tasks import LearningTask, group_targets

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
MOST_CASES, NEIGHBOURS, SIDE = 2000, 3, 160
START = '<!doctype html>\n<html lang="en" data-made-by="fedsap review">'


@dataclass(frozen=True)
class Suspect:
    """An image, or a group that has one label. `doubt` runs from 0 to 1."""

    path: str
    label: str
    suggested: str
    doubt: float
    doubted_by: str  # `this site`, `other sites`, `both`, or empty.
    rows: tuple[int, ...]  # Among the site's images. The first is the one at `path`.


def review(folder: str | Path, device: str = "auto", trust: str | None = None) -> list[Suspect]:
    """The labelled images of a model's site, with the likeliest mistakes first.

    `folder` must still be in its run folder or its site's state folder. Raises `InputError`.

        [(each.path, each.suggested) for each in review("runs/first/clients/north")[:10]]
    """
    return suspects(site_of(StoredModel(folder, None, device, trust)))


def site_of(model: StoredModel) -> SiteImages:
    if not (site := SiteImages.of(model)):
        raise InputError(
            f"{model.folder} is not beside its site's list of images. Give the model where its run "
            "wrote it: RUN/clients/ID, or state/latest at a real site."
        )
    return site


def suspects(site: SiteImages) -> list[Suspect]:
    """Rank the site's labels by doubt.

    Two classifiers judge each label: the site's own without that group, and the others'.
    """
    model = site.model
    images = site.images
    task = site.model.task
    splits = torch.tensor(images.splits)
    rows = splits.argsort(stable=True)[: int((splits != UNLABELLED).sum())]
    if not len(rows):
        raise InputError(f"The site of {model.folder} has no labels to review.")
    targets, groups, units = (
        each[rows]
        for each in (site.targets(), torch.tensor(images.groups), torch.tensor(images.units))
    )
    features = site.outputs(rows.tolist()).features
    parts = model.pipeline.parts
    everything = Samples(parts.without_matches(features) if parts else features, targets, groups)
    views = [_out_of_fold(task, everything, task.outputs(len(model.card.classes)))]
    if (path := site.state / OTHERS_SCORES).exists():
        views.append(_tempered(task, load_tensors(path)["scores"], everything))
    answers = [model.readout.answers(scores, units) for scores in views]
    places = answers[0].places
    cases = group_targets(targets, answers[0].places)
    marks = task.marks(cases, len(model.card.classes))
    shares = torch.stack([each.probabilities for each in answers])
    # A classifier that has never seen the given class has no say.
    is_judge = torch.stack([_knows(task, scores, targets, places) for scores in views])
    weights = (is_judge + 1e-6) / (is_judge + 1e-6).sum(0)
    belief = (weights[..., None] * shares).sum(0)
    doubts = _doubt(task, belief, marks) * is_judge.any(0)
    calls = task.calls(belief, {})
    objects = torch.stack([_doubt(task, each, marks) > 0.5 for each in shares]) & is_judge
    members = places.argsort(stable=True).split(places.bincount().tolist())
    found = []
    for case in doubts.argsort(descending=True, stable=True).tolist():
        shown = int(rows[answers[0].deciding[case]])
        who = [
            name
            for name, does in zip(("this site", "other sites"), objects[:, case], strict=False)
            if does
        ]
        found.append(
            Suspect(
                path=site.name(shown),
                label=labels_text(model, marks[case]),
                suggested=labels_text(model, calls[case] & (marks[case] >= 0)),
                doubt=float(doubts[case]),
                doubted_by="both" if len(who) > 1 else "".join(who),
                rows=tuple(dict.fromkeys([shown, *rows[members[case]].tolist()])),
            )
        )
    return found


def _out_of_fold(task: LearningTask, samples: Samples, outputs: int) -> Tensor:
    """An image whose class has no other group gets no score."""
    nothing = samples.rows(torch.zeros(len(samples.labels), dtype=torch.bool))
    held_out = task.fit_site(samples, nothing, outputs, None, None).rules.held_out
    assert held_out is not None
    scores = torch.full((len(samples.labels), outputs), RULED_OUT)
    return scores.index_copy(0, held_out.rows, held_out.scores.clamp(min=RULED_OUT))


def _tempered(task: LearningTask, scores: Tensor, samples: Samples) -> Tensor:
    """The less the others' classifier agrees with this site, the less sure it becomes."""
    choices, known = task.choices(scores, samples.labels)
    rows = is_possible(choices.gather(1, known.answers[:, None]).flatten())
    groups = samples.groups[known.rows][rows]
    return scores / (fit_temperature(choices[rows], known.answers[rows], groups) or 1.0)


def _knows(task: LearningTask, scores: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    known = task.decisions(targets)
    is_known = is_possible(scores[known.rows, known.outputs])
    return torch.isin(torch.arange(int(places.max()) + 1), places[known.rows[is_known]])


def _doubt(task: LearningTask, shares: Tensor, marks: Tensor) -> Tensor:
    """Return a doubt for each case, above a half where another answer is likelier than its own."""
    if not task.is_exclusive:
        return ((shares - marks).abs() * (marks >= 0)).amax(1)
    return (1 + (shares * (1 - marks)).amax(1) - (shares * marks).sum(1)) / 2


def check_target(path: Path) -> None:
    with suppress(OSError), path.open("rb") as earlier:
        if earlier.read(len(START)) == START.encode():
            return
    if path.exists():
        raise InputError(f"{path} exists, and is no earlier review. Choose another name.")


def write_page(site: SiteImages, suspects: Sequence[Suspect], path: Path) -> list[str]:
    """Write the page, and return any warnings.

    It holds the site's pictures, so only its owner can read it.
    """
    images = site.images
    model = site.model
    listed = suspects[:MOST_CASES]
    labels = {row: each.label for each in suspects for row in each.rows}
    rows = torch.tensor(list(labels))
    groups = torch.tensor(images.groups)
    features = site.outputs(list(labels)).features
    place = {row: n for n, row in enumerate(labels)}
    marks = model.task.marks(site.targets(), len(model.card.classes))
    cases: list[dict[str, Any]] = []
    for each in listed:
        own = each.rows[0]
        is_kin = groups[rows] == groups[own]
        like = nearest(features[place[own], None], features, NEIGHBOURS, is_kin[None])[0]
        files = {
            file_and_frame(images.refs[row])[0]: escaped(str(images.origins[row]))
            for row in each.rows
        }
        known = (marks[list(each.rows)] >= 0).any(0).nonzero().flatten().tolist()
        facts = {
            "row": own,
            "like": rows[like[~is_kin[like]]].tolist(),
            "files": files,
            "known": known,
        }
        cases.append(vars(each) | facts | {"path": escaped(each.path)})
    shown = {row for case in cases for row in (case["row"], *case["like"])}
    content: dict[str, Any] = {
        "classes": model.card.classes,
        "several": not model.task.is_exclusive,
        "canSave": not images.store,
        "cases": cases,
        "pictures": {
            row: {
                "src": _thumbnail(site, row),
                "label": labels[row],
                "path": escaped(site.name(row)),
            }
            for row in sorted(shown)
        },
    }
    gone = [site.name(row) for row, each in content["pictures"].items() if not each["src"]]
    notes = []
    if gone:
        notes.append(
            f"{len(gone)} of the page's {len(shown)} pictures are missing, since their files have "
            f"moved or changed, such as {escaped(gone[0])}. Put them back to see them."
        )
    page = Environment(autoescape=True).from_string(TEMPLATE)
    text = page.render(
        site=model.card.site,
        content=content,
        total=len(suspects),
        notes=notes,
        nonce=secrets.token_hex(8),
    )
    write_secret(path, (START + text).encode())
    return notes


def _thumbnail(site: SiteImages, row: int) -> str:
    if (pixels := site.pixels(row, (SIDE, SIDE, 3))) is None:
        return ""
    jpeg = io.BytesIO()
    Image.fromarray(np.asarray(pixels)).save(jpeg, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
