"""Look inside an input of cells, decide what to take from it, and say so once for all inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardify._schema.errors import InputError, listing, note, suggest, warn
from shardify._schema.fields import MATRIX
from shardify._schema.options import ReadOptions
from shardify._sources.cells.containers import LAYER, RAW, Container, X
from shardify._sources.cells.faults import Unusable
from shardify._sources.cells.gene_names import blank_ids, gene_ids, id_column, is_row_numbers
from shardify._sources.cells.source import Cells


@dataclass(frozen=True)
class Survey:
    """A source, with sentences about it in which `{}` stands for the inputs that they apply to."""

    source: Cells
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


def survey(blank: Cells, options: ReadOptions, *, thorough: bool) -> Survey:
    """Fill in a source's decisions. If `thorough`, read obs too, to find its faults now."""
    with blank.open() as container:
        key, counts = _choose_matrix(container, options.counts)
        source = replace(
            blank,
            matrix=key,
            values="counts" if counts else "other",
            gene_ids=options.gene_ids,
            layers=options.layer,
            obsm=options.obsm,
        )
        found = Survey(source, [], [])
        if counts or options.counts:
            what = "counts" if counts else "values that are not counts"
            found.notes.append(f"Taking {what} from {key} of {{}}.")
        else:
            others = [_flag(other) for other in container.matrices() if other != key]
            found.warnings.append(
                f"Found no counts (whole numbers, none negative) in {{}}. Taking {key} with its "
                "values as they are."
                + (f" --counts can name another matrix: {listing(others)}." if others else "")
            )
        _check_fields(source, container)
        _check_genes(found, container)
        if any(map(container.lacks_chunks, [key, *(LAYER + name for name in source.layers)])):
            found.warnings.append(
                "Some chunk files of the matrix in {} are missing, and read as zeros. "
                "Unless it holds large blocks of zeros, the copy is incomplete: copy it again."
            )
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


def holds_counts(values: np.ndarray) -> bool:
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        return False
    return bool((values >= 0).all())


def _choose_matrix(container: Container, asked: str | None) -> tuple[str, bool]:
    keys = container.matrices()
    if not keys:
        raise Unusable("has no matrix: no X, no raw.X and no layers. There is nothing to convert.")
    if asked is not None:
        wanted = (RAW if asked in ("raw", "raw/X") else asked, LAYER + asked)
        candidates = [key for key in wanted if key in keys][:1]
        if not candidates:
            raise Unusable(f"has no matrix {asked!r}. {suggest(asked, map(_flag, keys))}")
    else:
        candidates = [key for key in keys if key.lower() == f"{LAYER}counts"]
        candidates += [key for key in (RAW, X) if key in keys]
        if not candidates:
            raise Unusable(
                f"has no X. Choose one of its matrices with --counts: {listing(map(_flag, keys))}."
            )
    for key in candidates:
        if holds_counts(container.matrix(key).sample()):
            return key, True
    return X if X in candidates else candidates[0], False


def _flag(key: str) -> str:
    """What `--counts` calls a matrix."""
    short = key.removeprefix(LAYER)
    return "raw" if key == RAW else key if short in (X, "raw") else short


def _check_fields(source: Cells, container: Container) -> None:
    layers = [key.removeprefix(LAYER) for key in container.matrices() if key.startswith(LAYER)]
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
        if column is None and is_row_numbers(var.index):
            found.warnings.append(
                "The genes of {} are only numbered, so they match other files by position. "
                "--gene-ids can name a var column."
            )
