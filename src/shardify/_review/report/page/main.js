// Builds the page: a summary, and then each section that applies.

function cautions({ unlabelled, identical, not_primary, skipped, splits }) {
  const sizes = DATA.classes?.splits ?? {};
  const present = (code) => Object.values(sizes).some((split) => split[code]);
  const untrained = sizes.train?.filter((size, code) => !size && present(code)).length;
  const lines = [
    !splits.train && "The train split is empty.",
    untrained && `The train split lacks ${counted(untrained, "class")}.`,
    unlabelled && `No label: ${counted(unlabelled, NOUN)}. Only natural ratios draw them, with the label -1.`,
    identical && `${capitalized(counted(identical, NOUN))} ${identical === 1 ? "is" : "are"} identical to one in another split.`,
    not_primary && `is_primary_data is false for ${counted(not_primary, NOUN)}, which may be here twice.`,
    skipped.length && `Left out as unreadable: ${counted(skipped.length, "file")}.`,
  ].filter((line) => line);
  return lines.length > 0 && el("ul", { class: "cautions" }, lines.map((line) => el("li", {}, line)));
}

function summary(overview) {
  const { name, samples, genes, label, splits, size, shards, encodings, values } = overview;
  const tile = (title, value, aside) =>
    el("div", {}, el("dt", {}, title), el("dd", {}, value), el("dd", { class: "muted" }, userText(aside)));
  const bySplit = Object.entries(splits);
  return el("header", {},
    el("h1", {}, userText(name, "shardify report")),
    el("dl", { class: "tiles" },
      tile(`${NOUN}s`, whole(samples), `from ${counted(DATA.inputs.length, "input")}`),
      values && tile("genes", whole(genes), values === "counts" ? "holding counts" : "not counts"),
      DATA.classes && tile("classes", whole(DATA.classes.names.length), `by ${label.join(" | ")}`),
      tile("on disk", size, `${counted(shards, "tar")}, ${encodings.join(" and ")}`)),
    div("splits", bySplit.map(([split, count]) =>
      el("i", { style: { "--colour": colourOf(split), "flex-grow": count } }))),
    legend(bySplit.map(([split, count]) =>
      [`${split} ${whole(count)} (${percent(count / samples)})`, colourOf(split)])),
    cautions(overview));
}

function main() {
  const { overview } = DATA;
  const fields = (!overview.values || overview.fields.length > 1) && overview.fields;
  const sections = [
    ["classes", "Classes", DATA.classes, classesSection],
    ["hierarchy", "Hierarchy", DATA.hierarchies, hierarchySection],
    ["ratios", "Ratios", DATA.ratios, ratiosSection],
    ["depth", "Depth", DATA.depth, depthSection],
    ["panels", "Gene panels", DATA.panels, panelsSection],
    ["genome", "Chromosomes", DATA.genomes, genomeSection],
    ["fields", "Fields", fields, fieldsSection],
    ["filters", "Filters", DATA.filters, filtersSection],
    ["inputs", "Inputs", DATA.inputs, inputsSection],
    ["provenance", "Provenance", DATA.parts, provenanceSection],
  ].filter(([, , data]) => data);
  document.title = `${overview.name} · shardify report`;
  document.body.append(
    summary(overview),
    el("nav", {}, sections.map(([id, title]) => el("a", { href: `#${id}` }, title))),
    el("main", {}, sections.map(([id, title, data, draw]) =>
      el("section", { id }, el("h2", {}, title), draw(data)))),
    el("footer", { class: "muted" }, `A shard set of format ${overview.format_version}. `,
      "This page shows its manifest and tables; ", el("code", {}, "shardify verify"), " checks its tars."));
}

main();
