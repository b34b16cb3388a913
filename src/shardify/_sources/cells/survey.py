"""The first look inside an input of cells: decide what to take from it, and check that it is there.

Notes and warnings are collected as templates in which `{}` stands for the input's name, so that
`announce` can give each message once for all the inputs that it applies to.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from shardify._core.errors import InputError, listing, note, suggest, warn
from shardify._core.units import by_number, counted
from shardify._schema.fields import MATRIX
from shardify._schema.genes import MAX_FEATURES
from shardify._sources.cells import gene_names
from shardify._sources.cells.containers import LAYER, NO_MATRIX, RAW, Container, X, counts_name
from shardify._sources.cells.formats.h5mu import H5muFile
from shardify._sources.cells.lost_genes import find_lost_genes
from shardify._sources.cells.matrix_choice import Candidate, LostCells, choose_matrix
from shardify._sources.cells.modalities import WIDE
from shardify._sources.cells.source import CellObject, CellSource
from shardify._sources.options import ReadOptions
from shardify._sources.read_errors import Unusable


@dataclass
class Survey:
    """A source with its decisions filled in, and the templates of the messages about it."""

    source: CellSource
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_field_names(options: ReadOptions) -> None:
    names = [MATRIX, *options.layer, *options.obsm]
    for name in names:
        if names.count(name) > 1:
            raise InputError(
                f"--layer and --obsm would make two fields named {name!r} (the cell's own "
                f"matrix is {MATRIX!r}). Rename one in the input."
            )


def survey(source: CellSource, options: ReadOptions, *, read_obs: bool) -> Survey:
    """Survey a newly opened source. With `read_obs`, errors in obs are found now too."""
    source = replace(source, cells_in=options.cells_in)
    with source.open() as container:
        asked = options.counts
        if isinstance(container, H5muFile):
            modality, asked = container.parse(asked or container.gene_expression())
            container.select(modality)
            source = replace(source, modality=modality)
        elif obsm := _obsm_without_matrix(container, options):
            return _survey_obsm(source, container, obsm, read_obs)
        in_memory = isinstance(source, CellObject)
        chosen, passed_over = choose_matrix(container, asked, in_memory=in_memory)
        stored = [chosen.key, *(LAYER + name for name in options.layer)]
        source = replace(
            source,
            matrix=chosen.key,
            values="counts" if chosen.counts else "other",
            gene_ids=options.gene_ids,
            layers=options.layer,
            obsm=options.obsm,
            unstored_layers=tuple(n for n in _layers(container) if LAYER + n not in stored),
            unstored_obsm=tuple(k for k in container.obsm_keys() if k not in options.obsm),
            warned_of_gap=chosen.lost is not None,
        )
        result = Survey(source, container.notes())
        _check_fields(source, container)
        result.source = replace(source, columns=_obsm_column_names(result, container))
        _explain_choice(result, container, chosen, passed_over, asked=bool(asked))
        if isinstance(container, H5muFile):
            _add_modalities(result, container, options.modality)
        _check_genes(result, container)
        if any(map(container.lacks_chunks, stored)):
            result.warnings.append(
                "Some chunk files of the matrix in {} are missing, and read as zeros. "
                "Unless it holds large blocks of zeros, the copy is incomplete: copy it again."
            )
        _check_obsm_chunks(result, container)
    if source.layers and source.matrix == RAW:
        _check_layer_genes(result)
    if read_obs:
        _read_through(source.obs_blocks())
    return result


def announce(surveys: Sequence[Survey]) -> None:
    """Give each note and warning once, naming the inputs that it applies to."""
    for report, kind in ((note, "notes"), (warn, "warnings")):
        inputs: dict[str, list[str]] = {}
        for result in surveys:
            for template in getattr(result, kind):
                inputs.setdefault(template, []).append(result.source.name)
        for template, names in inputs.items():
            if len(names) == 1:
                subject = names[0]
            elif len(names) == len(surveys):
                subject = f"all {len(names):,} inputs"
            else:
                subject = f"{len(names):,} inputs ({listing(names, 3)})"
            report(template.replace("{}", subject, 1))


def _obsm_without_matrix(container: Container, options: ReadOptions) -> Sequence[str]:
    """The obsm entries to store if the input has no matrix, and otherwise none."""
    keys = container.matrices()
    if options.counts or options.layer or keys not in ([], [X]) or not container.obsm_keys():
        return ()
    if keys and container.matrix(X).shape[1]:
        return ()
    # Genes without a matrix suggest that it was lost, so the user must ask for obsm.
    if not options.obsm and len(container.var(X)):
        raise Unusable(
            "has no matrix: no X, no raw.X and no layers. To convert its obsm alone, name the "
            f"entries with --obsm: {listing(container.obsm_keys())}."
        )
    return options.obsm or tuple(container.obsm_keys())


def _survey_obsm(
    source: CellSource, container: Container, obsm: Sequence[str], read_obs: bool
) -> Survey:
    unstored = tuple(key for key in container.obsm_keys() if key not in obsm)
    result = Survey(replace(source, matrix=NO_MATRIX, obsm=obsm, unstored_obsm=unstored))
    _check_fields(result.source, container)
    _check_obsm_chunks(result, container)
    result.source = replace(result.source, columns=_obsm_column_names(result, container))
    result.notes.append(f"There is no matrix in {{}}, so the fields are obsm {listing(obsm)}.")
    if read_obs:
        _read_through(container.obs_blocks(NO_MATRIX))
    return result


def _read_through(blocks: Iterable[pd.DataFrame]) -> None:
    for _ in blocks:
        pass


def _check_obsm_chunks(result: Survey, container: Container) -> None:
    if partial := [name for name in result.source.obsm if container.lacks_chunks(f"obsm/{name}")]:
        result.warnings.append(
            f"In {{}}, some chunk files of obsm {listing(partial)} are missing, and read as "
            "zeros. Unless it holds large blocks of zeros, copy the input again."
        )


def _add_modalities(result: Survey, file: H5muFile, asked: Sequence[str]) -> None:
    """Choose the matrix of each other modality that is to be stored, and name its columns."""
    source, keys, columns = result.source, {}, dict(result.source.columns)
    result.notes.append(f"The field x is the modality {source.modality!r} of {{}}.")
    if lacking := file.cells_left_out():
        result.warnings.append(
            f"{counted(lacking, 'cell')} of {{}} {by_number(lacking, 'has', 'have')} no "
            f"{source.modality!r}, and {by_number(lacking, 'is', 'are')} left out. --counts can "
            "name another modality."
        )
    for name, matrix in map(file.parse, asked or (file.parts if file.shares_cells else ())):
        if name == source.modality:
            continue
        part, remedy = file.parts[name], "--modality NAME[/LAYER] names those to store."
        if name in (MATRIX, *source.layers, *source.obsm):
            raise Unusable(f"has a modality {name!r}, and another field has that name. {remedy}")
        try:
            key = keys[name] = choose_matrix(part, matrix, in_memory=False)[0].key
        except Unusable as error:
            raise Unusable(f"has a modality {name!r} that {error} {remedy}") from None
        part.matrix(key).check()
        modality, names = file.modality(name, key), part.var(key).index.to_series()
        if not 0 < modality.width == len(names):
            raise Unusable(
                f"names {counted(len(names), 'column')} of {name!r}, whose matrix has "
                f"{modality.width:,}. {remedy}"
            )
        if (repeats := names.groupby(names).cumcount()).any():
            names = names.where(repeats == 0, names + "-" + repeats.astype(str))
            result.warnings.append(f"In {{}}, repeated column names of {name!r} get -1, -2, ...")
        columns[name] = tuple(names)
        text = f"The field {name!r} is {key} of that modality of {{}}."
        if not modality.present.all():
            text += f" Some cells lack it: batch['has_{name}'] says which have it."
        if modality.width > WIDE:
            text += " It is wide, so a loader delivers it only if fields= names it."
        result.notes.append(text)
    result.source = replace(source, modalities=keys, columns=columns)


def _explain_choice(
    result: Survey, container: Container, chosen: Candidate, skipped: list[LostCells], asked: bool
) -> None:
    key = chosen.key
    if chosen.counts or asked:
        what = "counts" if chosen.counts else "values that are not counts"
        result.notes.append(f"Taking {what} from {key} of {{}}.")
    else:
        others = [counts_name(other) for other in container.matrices() if other != key]
        result.warnings.append(
            f"Found no counts (whole numbers, none negative) in {{}}. Taking {key} with its "
            "values as they are."
            + (f" --counts can name another matrix: {listing(others)}." if others else "")
        )
    for lost in skipped:
        result.warnings.append(
            f"In {{}}, {lost.describe()}, so {key} is taken instead. "
            f"--counts {counts_name(lost.key)} would keep those cells empty."
        )
    if chosen.lost:
        result.warnings.append(chosen.lost.warning("{}"))
    elif chosen.blank and container.matrix(key).shape[0]:
        result.warnings.append(f"In {{}}, {key} has no values, so every cell is empty.")
    elif not asked and len(lost_genes := find_lost_genes(container, key)):
        result.warnings.append(
            f"In {{}}, at least {counted(len(lost_genes), 'gene')} with values in X "
            f"{by_number(len(lost_genes), 'is', 'are')} zero in {key}, as after an outer join: "
            f"{listing(container.var(key).index[lost_genes], 3)}. Remove such genes from the "
            f"input, or take X with --counts X. --counts {counts_name(key)} stores the zeros "
            "without this warning."
        )


def _layers(container: Container) -> list[str]:
    return [key.removeprefix(LAYER) for key in container.matrices() if key.startswith(LAYER)]


def _check_fields(source: CellSource, container: Container) -> None:
    """Check that the layers and obsm entries exist, and that all have a row for each cell."""
    for name in source.layers:
        if name not in (layers := _layers(container)):
            raise Unusable(f"has no layer {name!r}. {suggest(name, layers)}")
    shapes: dict[str, tuple[int, ...]] = {}
    for matrix in source.sparse_matrices(container).values():
        matrix.check()
        shapes[matrix.name] = matrix.shape
    for key in source.obsm:
        if key not in container.obsm_keys():
            raise Unusable(f"has no obsm entry {key!r}. {suggest(key, container.obsm_keys())}")
        array = container.obsm(key)
        if array.dtype.kind not in "biufc":
            raise Unusable(f"has an obsm entry {key!r} that is not all numbers. Move it to obs.")
        shapes[f"obsm/{key}"] = array.shape
    cells = container.matrix(source.matrix).shape[0]
    for name, shape in shapes.items():
        if shape[:1] != (cells,):
            raise Unusable(
                f"has {counted(cells, 'cell')} in {source.matrix or 'obs'}, but {name} has "
                f"shape {shape}. Write it again."
            )


def _obsm_column_names(result: Survey, container: Container) -> dict[str, tuple[str, ...]]:
    """The column names of each obsm table, if they can be used to match it between inputs."""
    columns = {}
    for key in result.source.obsm:
        table = container.obsm_entry(key)
        if not isinstance(table, pd.DataFrame):
            continue
        cells = container.cell_names(result.source.matrix)
        if not table.index.equals(cells) and table.index.isin(cells).all():
            raise Unusable(
                f"lists the cells of obsm entry {key!r} in another order than obs. Write it again."
            )
        names = tuple(map(str, table.columns))
        if len(set(names)) < len(names):
            result.warnings.append(
                f"In {{}}, some columns of obsm entry {key!r} share a name. The names are not "
                "kept, and the columns are matched by position. Rename them to change that."
            )
        elif not table.columns.equals(pd.RangeIndex(len(names))):  # Not just pandas' default.
            columns[key] = names
    return columns


def _check_genes(result: Survey, container: Container) -> None:
    """Check that each matrix has a var row and an id for each of its columns."""
    asked = result.source.gene_ids
    for name, matrix in result.source.sparse_matrices(container).items():
        var = container.var(matrix.name)
        if not matrix.shape[1]:
            raise Unusable(f"has no genes in {matrix.name}. There is nothing to convert.")
        if len(var) != matrix.shape[1]:
            hint = " The matrix looks transposed." if len(var) == matrix.shape[0] else ""
            raise Unusable(
                f"names {counted(len(var), 'gene')}, but {matrix.name} has {matrix.shape[1]:,}."
                f"{hint} Write it again."
            )
        # The resolver checks this for all inputs together, but only after slow work on each name.
        if name == MATRIX and len(var) > MAX_FEATURES and var.index.nunique() > MAX_FEATURES:
            raise Unusable(
                f"has {len(var):,} features, and the limit is {MAX_FEATURES:,}. Keep fewer of them."
            )
        gene_names.gene_ids(var, gene_names.id_column(var, asked))
        if name == MATRIX:
            notes, warnings = gene_names.messages(var, asked)
            result.notes += notes
            result.warnings += warnings


def _check_layer_genes(result: Survey) -> None:
    """Layers have the genes of X, but are stored over those of raw.X. Report any difference."""
    genes = result.source.genes()
    assert genes is not None
    for name, own in genes.columns.items():
        ids, layer_ids = pd.Index(genes.ids), pd.Index(own)
        if len(lost := layer_ids[~layer_ids.isin(ids)]):
            result.warnings.append(
                f"In {{}}, layer {name!r} loses the genes that raw.X lacks: {listing(lost, 3)}. "
                "Give raw.var the same ids as var, or take X with --counts X."
            )
        if absent := int((~ids.isin(layer_ids)).sum()):
            result.notes.append(
                f"In {{}}, layer {name!r} lacks {absent:,} of the genes of raw.X, and is stored "
                "with zeros for them."
            )
