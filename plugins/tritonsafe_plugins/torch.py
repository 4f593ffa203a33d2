"""torch: explains ragged batches in the DataLoader, and tells its workers their rank."""

from tritonsafe import Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import later

plugin = Plugin(
    "torch",
    [
        Replace(
            "torch.utils.data._utils.collate:default_collate",
            "the error for a ragged batch names neither the field nor the samples",
            later("torch:collate"),
            expect(params="batch"),
        ),
        Replace(
            "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
            "the error for a ragged batch does not name the dataset's indices",
            later("torch:fetch"),
            expect(params="self possibly_batched_index"),
        ),
        Replace(
            "torch.utils.data.dataloader:DataLoader._get_iterator",
            "spawned workers do not know their rank, for logs and reports",
            later("torch:start_workers"),
            expect(params="self", uses="num_workers"),
        ),
    ],
)
