"""`Store`: reads a study's folder. It knows which shards are listed, which of them count, and their rows."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from perturbprop.framework.shards import Frames, Series, Shard
from perturbprop.study.planning.design import DEFAULTS
from perturbprop.study.storage import migrations
from perturbprop.study.storage.integrity import contradictions
from perturbprop.study.storage.manifest import Manifest, damaged
from perturbprop.study.storage.shard_files import ShardFiles

MANIFEST = "manifest.json"
_JOIN_EVERY = 64  # small tables take many times the memory of their rows, so they are joined as they are read

type ArrowTables = dict[str, pa.Table]


class Store:
    """A folder's manifest, with its shards by series.

    A series is *current* while all of its basis is the folder's. Only current series are read, so a table never mixes
    two versions of an analysis or of a user's function. The others count as missing until a run asks for them again.
    """

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.folder = path.parent
        self.files = ShardFiles(self.folder)
        self.manifest = manifest
        self.shards = dict(record.unpacked() for record in manifest.series)
        manifest.series = []  # from here on they are in `shards`
        self._fill_in_later_options()
        for cause in contradictions(manifest, self.shards):
            raise damaged(path, cause)

    def _fill_in_later_options(self) -> None:
        """An option that is newer than the folder was at its default when the shards were computed."""
        settings = self.manifest.settings
        for options in DEFAULTS.option_sets:
            if (table := options.table) is not None and table in settings:
                recorded = settings[table] if isinstance(settings[table], dict) else {}
                settings[table] = DEFAULTS.recorded_value(table) | recorded

    def is_current(self, series: Series) -> bool:
        return all(self.manifest.basis.get(name) == version for name, version in series.basis)

    def pending(self, planned: Iterable[Shard]) -> list[Shard]:
        """Returns the shards that still have to be computed. A stored one with more samples serves for a smaller."""
        listed = defaultdict(list)
        for series, shards in self.shards.items():
            for shard in shards:
                listed[series, shard.start].append(shard)

        def is_stored(wanted: Shard) -> bool:
            candidates = listed[wanted.series, wanted.start]
            return any(shard.stop >= wanted.stop and self.files.is_whole(shard) for shard in candidates)

        return [shard for shard in planned if not is_stored(shard)]

    def read(self, shard: Shard) -> ArrowTables | None:
        """Returns a shard's tables in today's format, or None if any is absent or damaged."""
        contents = self.files.read(shard)
        return None if contents is None else migrations.read_tables(contents, shard.series, self.manifest.settings)

    def rows_read_by(self, readers: Iterable[Shard]) -> Frames:
        """Returns the stored rows that these shards are computed from."""
        wanted: dict[Shard, None] = {}  # an ordered set
        for reader in readers:
            if reader.series.reads is None:
                continue
            for series, shards in self.shards.items():
                if series.is_read_by(reader.series) and self.is_current(series):
                    wanted |= dict.fromkeys(filter(reader.overlaps, shards))
        tables = [self.read(shard) for shard in wanted]
        if None in tables:
            raise OSError("A stored shard was damaged during the run: run the study again.")
        return _joined(filter(None, tables))

    def collect(self, sizes: Mapping[Hashable, int] | None = None) -> tuple[Frames, list[Shard]]:
        """Returns the whole tables, and the listed shards that are absent, damaged or outdated.

        Args:
            sizes: Read only the series of these slots, and of each only so many samples.
        """
        missing = []

        def tables_that_count() -> Iterator[ArrowTables]:
            for alternatives in self._alternatives():
                largest = alternatives[0]
                size = largest.stop if sizes is None else sizes.get(largest.series.slot, 0)
                if size <= largest.start:
                    continue
                stop, tables = self._first_usable(alternatives)
                if stop < largest.stop:
                    missing.append(largest)
                yield tables if stop <= size else _first_samples(tables, size)

        frames = _joined(tables_that_count())
        return frames, missing

    def _first_usable(self, shards: Iterable[Shard]) -> tuple[int, ArrowTables]:
        """Returns the stop and the tables of the first shard that is current and whole, or 0 and no tables."""
        for shard in shards:
            if self.is_current(shard.series) and (tables := self.read(shard)) is not None:
                return shard.stop, tables
        return 0, {}

    def _alternatives(self) -> list[list[Shard]]:
        """Groups the shards that would fill the same rows, of which only one can count.

        Within a group the largest comes first, and among equals the one that was listed last. The groups are in the
        order of the tables' rows: by model and condition as these were first planned, and then by sample.
        """
        groups = defaultdict(list)
        rank_of_condition: dict[Hashable, int] = {}
        for series, shards in self.shards.items():
            rank_of_condition.setdefault((series.model, series.condition), len(rank_of_condition))
            slot = series.slot
            for shard in shards:
                groups[slot, shard.start].append(shard)

        def row_order(group: list[Shard]) -> tuple[int, int]:
            first = group[0]
            return rank_of_condition[first.series.model, first.series.condition], first.start

        in_order = sorted(groups.values(), key=row_order)
        return [sorted(group, key=lambda shard: shard.stop)[::-1] for group in in_order]


def _first_samples(tables: ArrowTables, count: int) -> ArrowTables:
    return {
        name: table.filter(pc.field("sample") < count) if "sample" in table.column_names else table
        for name, table in tables.items()
    }


def _joined(shards: Iterable[ArrowTables]) -> Frames:
    """Returns the shards' rows, in their order, as one frame for each table that has any."""
    blocks: dict[str, list[pa.Table]] = defaultdict(list)
    recent: dict[str, list[pa.Table]] = defaultdict(list)
    for tables in shards:
        for name, table in tables.items():
            if not table.num_rows:
                continue
            recent[name].append(table)
            if len(recent[name]) == _JOIN_EVERY:
                blocks[name].append(_concatenated(recent[name]).combine_chunks())
                recent[name] = []
    frames = {}
    for name, last in recent.items():
        frames[name] = _concatenated([*blocks.pop(name, ()), *last]).to_pandas(use_threads=False)
        pa.default_memory_pool().release_unused()
    return frames


def _concatenated(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")
