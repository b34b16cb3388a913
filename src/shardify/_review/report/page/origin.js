// The sections on what the samples are and where they came from.

function fieldsSection(fields) {
  const shape = ({ kind, shape }) => {
    if (kind === "sparse") return counted(DATA.overview.genes, "gene");
    if (kind === "bytes") return "–";
    return shape.map((size) => (size === null ? "any" : whole(size))).join(" × ") || "one value";
  };
  return [
    muted(`What a ${NOUN} is made of.`),
    table({
      rows: fields,
      noun: "field",
      text: ({ name }) => name,
      columns: [
        { title: "Field", kind: "name", cell: ({ name }) => userText(name) },
        { title: "kind", kind: "prose", cell: ({ kind }) => kind },
        { title: "type", kind: "prose", cell: ({ dtype }) => dtype ?? "–" },
        { title: "shape", kind: "prose", cell: shape },
      ],
    }),
  ];
}

function filtersSection(filters) {
  const read = sum(DATA.inputs.map((input) => input.read));
  const scale = linearScale(0, read, compact, 1);
  let left = read;
  const rows = [
    { title: "in the inputs", size: read, colour: "var(--gap)" },
    ...filters.map(([flag, size]) =>
      ({ title: el("code", {}, userText(flag)), size, from: (left -= size), colour: "var(--alert)" })),
    { title: "kept", size: DATA.overview.samples, colour: ACCENT },
  ];
  return [
    muted("What each filter dropped, of what those before it left."),
    table({
      rows,
      size: rows.length,
      columns: [
        { title: "", kind: "name", cell: ({ title }) => title },
        { title: axis(scale), kind: "plot", cell: (row) => bars(scale, [[row.size, row.colour, row.from]]) },
        { title: `${NOUN}s`, cell: ({ size, from }) => (from && size ? "−" : "") + whole(size) },
        { title: "share", cell: ({ size }) => percent(size / read) },
      ],
    }),
  ];
}

function inputsSection(inputs) {
  const { depth, parts, overview } = DATA;
  const input = (i) => {
    const { name, path, digest } = inputs[i];
    return populate(userText(name), { title: `${path ?? name}\ndigest ${digest}` }, []);
  };
  const counts = overview.values === "counts" ? "counts" : "sum";
  return [
    table({
      rows: range(inputs.length),
      noun: "input",
      size: 10,
      text: (i) => `${inputs[i].name} ${inputs[i].path ?? ""}`,
      columns: [
        { title: "Input", kind: "name", key: (i) => inputs[i].name, cell: input },
        parts.length > 1 && numberColumn("part", (i) => inputs[i].part),
        { title: "size", cell: (i) => inputs[i].size ?? "–" },
        numberColumn(`${NOUN}s`, (i) => inputs[i].read),
        numberColumn("kept", (i) => inputs[i].kept),
        depth && numberColumn(`median ${counts}`, (i) => depth.total.medians[i], number),
        depth && numberColumn("median genes", (i) => depth.genes.medians[i], number),
      ].filter((column) => column),
    }),
    overview.skipped.length > 0 && [el("h3", {}, "Left out as unreadable"), pairTable(overview.skipped, "file")],
  ];
}

const pairTable = (rows, noun) => table({
  rows,
  noun,
  text: (row) => row.join(" "),
  columns: [
    { title: capitalized(noun), kind: "name", cell: ([title]) => userText(title) },
    { title: "", kind: "prose", cell: ([, text]) => text },
  ],
});

function provenanceSection(parts) {
  const part = ({ id, version, encoding, samples, inputs, options, findings }, i) => {
    const details = el("details", { class: "findings" }, el("summary", {}, "What the conversion found"));
    details.addEventListener("toggle", () => details.append(pairTable(findings, "finding")), { once: true });
    return div("part",
      el("h3", {}, `Part ${i + 1}: ${i ? "an append" : "the conversion"}`),
      definitions([["id", id], ["shardify", version], ["encoding", encoding], ["inputs", whole(inputs)],
        [`${NOUN}s`, whole(samples)]]),
      options.length
        ? el("p", { class: "options" }, options.map((option) => [el("code", {}, option), " "]))
        : muted("Every option had its default."),
      findings.length > 0 && details);
  };
  return parts.map(part);
}
