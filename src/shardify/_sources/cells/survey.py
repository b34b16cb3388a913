"""Look inside an input of cells, decide what to take from it, and say so once for all inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from shardify._core.errors import InputError, listing, note, suggest, warn
from shardify._schema.fields import MATRIX
from shardify._sources.cells.containers import LAYER, RAW, Container, column_names, counts_name
from shardify._sources.cells.empty_cells import Gap
from shardify._sources.cells.faults import Unusable
from shardify._sources.cells.gene_names import blank_ids, gene_ids, id_column, is_only_numbered
from shardify._sources.cells.matrix_choice import Candidate, choose_matrix
from shardify._sources.cells.source import CellObject, CellSource
from shardify._sources.options import ReadOptions


@dataclass(frozen=True)
class Survey:
    """A source, with sentences about it in which `{}` stands for the inputs that they apply to."""

    source: CellSource
    notes: list[str]
    warnings: list[str]


def check_field_names(options: ReadOptions) -> None:
    names = [MATRIX, *options.layer, *options.obsm]
    for name in names:
        if names.count(name) > 1:
            raise InputError(
                f"--layer and --obsm would make two fields named {name!r} (the cell's own "
                f"matrix is {MATRIX!r}). Rename one in the input."
            )


def survey(blank: CellSource, options: ReadOptions, *, thorough: bool) -> Survey:
    """Fill in a source's decisions. If `thorough`, read obs too, to find its faults now."""
    with blank.open() as container:
        in_memory = isinstance(blank, CellObject)
        chosen, passed_over = choose_matrix(container, options.counts, in_memory=in_memory)
        key, stored = chosen.key, {chosen.key, *(LAYER + name for name in options.layer)}
        source = replace(
            blank,
            matrix=key,
            values="counts" if chosen.counts else "other",
            gene_ids=options.gene_ids,
            layers=options.layer,
            obsm=options.obsm,
            unstored_layers=tuple(n for n in _layers(container) if LAYER + n not in stored),
            unstored_obsm=tuple(k for k in container.obsm_keys() if k not in options.obsm),
            warned_of_gap=chosen.gap is not None,
        )
        _check_fields(source, container)
        warnings: list[str] = []
        source = replace(source, columns=_table_columns(source, container, warnings))
        found = Survey(source, [], warnings)
        _explain_choice(found, container, chosen, passed_over, asked=bool(options.counts))
        _check_genes(found, container)
        if any(map(container.lacks_chunks, [key, *(LAYER + name for name in source.layers)])):
            found.warnings.append(
                "Some chunk files of the matrix in {} are missing, and read as zeros. "
                "Unless it holds large blocks of zeros, the copy is incomplete: copy it again."
            )
        if partial := [name for name in source.obsm if container.lacks_chunks(f"obsm/{name}")]:
            found.warnings.append(
                f"In {{}}, some chunk files of obsm {listing(partial)} are missing, and read as "
                "zeros. Unless it holds large blocks of zeros, copy the input again."
            )
    if source.layers and source.matrix == RAW:
        _check_layer_genes(found)
    if thorough:
        source.obs()
    return found


def announce(surveys: Sequence[Survey]) -> None:
    for say, sentences in ((note, "notes"), (warn, "warnings")):
        inputs: dict[str, list[str]] = {}
        for found in surveys:
            for sentence in getattr(found, sentences):
                inputs.setdefault(sentence, []).append(found.source.name)
        for sentence, names in inputs.items():
            if len(names) == 1:
                subject = names[0]
            elif len(names) == len(surveys):
                subject = f"all {len(names):,} inputs"
            else:
                subject = f"{len(names):,} inputs ({listing(names, 3)})"
            say(sentence.replace("{}", subject, 1))


def _explain_choice(
    found: Survey, container: Container, chosen: Candidate, passed_over: list[Gap], *, asked: bool
) -> None:
    key = chosen.key
    if chosen.counts or asked:
        what = "counts" if chosen.counts else "values that are not counts"
        found.notes.append(f"Taking {what} from {key} of {{}}.")
    else:
        others = [counts_name(other) for other in container.matrices() if other != key]
        found.warnings.append(
            f"Found no counts (whole numbers, none negative) in {{}}. Taking {key} with its "
            "values as they are."
            + (f" --counts can name another matrix: {listing(others)}." if others else "")
        )
    for gap in passed_over:
        found.warnings.append(
            f"In {{}}, {gap.describe()}, so {key} is taken instead. "
            f"--counts {counts_name(gap.key)} would keep those cells empty."
        )
    if chosen.gap:
        found.warnings.append(chosen.gap.warning("{}"))
    elif chosen.blank and container.matrix(key).shape[0]:
        found.warnings.append(f"In {{}}, {key} has no values, so every cell is empty.")


def _layers(container: Container) -> list[str]:
    return [key.removeprefix(LAYER) for key in container.matrices() if key.startswith(LAYER)]


def _table_columns(
    source: CellSource, container: Container, warnings: list[str]
) -> dict[str, tuple[str, ...]]:
    """The names by which the columns of each obsm table can be matched."""
    columns = {}
    for key in source.obsm:
        table = container.obsm_entry(key)
        if not isinstance(table, pd.DataFrame):
            continue
        cells = container.cell_names(source.matrix)
        if not table.index.equals(cells) and table.index.isin(cells).all():
            raise Unusable(
                f"lists the cells of obsm entry {key!r} in another order than obs. Write it again."
            )
        names = column_names(table)
        if names and len(set(names)) < len(names):
            warnings.append(
                f"In {{}}, some columns of obsm entry {key!r} share a name. The names are not "
                "kept, and the columns are matched by position. Rename them to change that."
            )
        elif names:
            columns[key] = names
    return columns


def _check_fields(source: CellSource, container: Container) -> None:
    layers = _layers(container)
    for name in source.layers:
        if name not in layers:
            raise Unusable(f"has no layer {name!r}. {suggest(name, layers)}")
    shapes: dict[str, tuple[int, ...]] = {}
    for matrix in source.sparse(container).values():
        matrix.check()
        shapes[matrix.name] = matrix.shape
    for key in source.obsm:
        if key not in container.obsm_keys():
            raise Unusable(f"has no obsm entry {key!r}. {suggest(key, container.obsm_keys())}")
        array = container.obsm(key)
        if array.dtype.kind not in "biufc":
            raise Unusable(f"has an obsm entry {key!r} that is not all numbers. Move it to obs.")
        shapes[f"obsm/{key}"] = array.shape
    cells = shapes[source.matrix][0]
    for name, shape in shapes.items():
        if shape[:1] != (cells,):
            raise Unusable(
                f"has {cells:,} cells in {source.matrix}, but {name} has shape {shape}. "
                "Write it again."
            )


def _check_layer_genes(found: Survey) -> None:
    """Layers are stored over the genes of raw.X, though they have those of X."""
    genes = found.source.genes()
    for name, own in genes.columns.items():
        ids, layer_ids = pd.Index(genes.ids), pd.Index(own)
        if len(lost := layer_ids[~layer_ids.isin(ids)]):
            found.warnings.append(
                f"In {{}}, layer {name!r} loses the genes that raw.X lacks: {listing(lost, 3)}. "
                "Give raw.var the same ids as var, or take X with --counts X."
            )
        if absent := int((~ids.isin(layer_ids)).sum()):
            found.notes.append(
                f"In {{}}, layer {name!r} lacks {absent:,} of the genes of raw.X, and is stored "
                "with zeros for them."
            )


def _check_genes(found: Survey, container: Container) -> None:
    source = found.source
    for field, matrix in source.sparse(container).items():
        var = container.var(matrix.name)
        if not matrix.shape[1]:
            raise Unusable(f"has no genes in {matrix.name}. There is nothing to convert.")
        if len(var) != matrix.shape[1]:
            turned = " The matrix looks transposed." if len(var) == matrix.shape[0] else ""
            raise Unusable(
                f"names {len(var):,} genes, but {matrix.name} has {matrix.shape[1]:,}.{turned} "
                "Write it again."
            )
        column = id_column(var, source.gene_ids)
        gene_ids(var, column)
        if field != MATRIX:
            continue
        if column is not None and source.gene_ids is None:
            found.notes.append(
                f"The var index of {{}} is only numbers, so gene ids come from {column!r}."
            )
        if blank_ids(var, column):
            found.warnings.append(
                f"In {{}}, var column {column!r} is blank for some genes. They are named by "
                "the var index."
            )
        if column is None and is_only_numbered(var):
            found.warnings.append(
                "The genes of {} are only numbered, so they match other files by position. "
                "--gene-ids can name a var column."
            )
