"""torch: names the batch of any death, explains ragged batches, and keeps DDP's ranks in step."""

from tritonsafe import Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe._patches.types import Later

_DEATHS = "tritonsafe._data.deaths"

plugin = Plugin(
    "torch",
    [
        Replace(
            "torch.utils.data._utils.collate:default_collate",
            "the error for a ragged batch names neither the field nor the samples",
            Later("tritonsafe._data.loader:collate"),
            expect(params="batch"),
        ),
        Replace(
            "torch.utils.data.dataloader:DataLoader._get_iterator",
            "an error does not name its batch",
            Later("tritonsafe._data.loader:make_iterator"),
            expect(params="self", uses="num_workers"),
        ),
        Replace(
            "torch.utils.data.dataloader:_DatasetKind.create_fetcher",
            "a worker does not say which samples it has loaded, or which it died on",
            Later("tritonsafe._data.recording:create_fetcher"),
            expect(params="kind dataset auto_collation collate_fn drop_last"),
        ),
        Replace(
            "torch.utils.data.dataloader:_BaseDataLoaderIter._reset",
            "an error does not name a batch that workers have loaded",
            Later(f"{_DEATHS}:reset"),
            expect(params="self loader first_iter"),
        ),
        Replace(
            "torch._utils:ExceptionWrapper.__init__",
            "a worker's error does not name the sample that it was loading",
            Later(f"{_DEATHS}:wrap_error"),
            expect(params="self exc_info where"),
        ),
        Replace(
            "torch.multiprocessing.spawn:_wrap",
            "the error of a spawned rank does not name its batch",
            Later(f"{_DEATHS}:run_spawned"),
            expect(uses="exit format_exc"),
        ),
        Replace(
            "torch.nn.parallel.distributed:DistributedDataParallel._ddp_init_helper",
            "a rank whose batch has no objects skips a layer, and leaves the others waiting",
            Later("tritonsafe._ddp.hooks:make_reducer"),
            expect(uses="Reducer"),
        ),
    ],
)
