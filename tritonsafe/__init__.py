"""Keeps object-detection training alive on crowded, empty and ragged batches.

Every Python process imports this module at start-up, so it loads each name on first use.
"""

from tritonsafe import _boot, _startup

__version__ = _boot.__version__

TYPE_CHECKING = False  # importing typing would take longer than the rest of start-up
if TYPE_CHECKING:
    from tritonsafe._guard.api import guard as guard
    from tritonsafe._ops.collate import Collate as Collate
    from tritonsafe._ops.collate import collate as collate
    from tritonsafe._ops.index import gather as gather
    from tritonsafe._ops.index import index as index
    from tritonsafe._ops.index import index_put_ as index_put_
    from tritonsafe._ops.index import index_select as index_select
    from tritonsafe._ops.masks import encode_masks as encode_masks
    from tritonsafe._ops.masks import mask_iou as mask_iou
    from tritonsafe._ops.match import Matches as Matches
    from tritonsafe._ops.match import match_boxes as match_boxes
    from tritonsafe._ops.nonzero import masked_select as masked_select
    from tritonsafe._ops.nonzero import nonzero as nonzero
    from tritonsafe._ops.pairs import best_pairs as best_pairs
    from tritonsafe._ops.pairs import box_pairs as box_pairs
    from tritonsafe._ops.pairs import top_pairs as top_pairs
    from tritonsafe._ops.reshape import reshape as reshape
    from tritonsafe._ops.reshape import view as view
    from tritonsafe._ops.stack import Packed as Packed
    from tritonsafe._ops.stack import Padded as Padded
    from tritonsafe._ops.stack import pack as pack
    from tritonsafe._ops.stack import stack as stack
    from tritonsafe._ops.table import register as register
    from tritonsafe._patches.activation import activate as activate
    from tritonsafe._patches.activation import deactivate as deactivate
    from tritonsafe._patches.pieces.in_pieces import in_pieces as in_pieces
    from tritonsafe._patches.plugins import LazyPlugin as LazyPlugin
    from tritonsafe._patches.plugins import Plugin as Plugin
    from tritonsafe._patches.structure import Sites as Sites
    from tritonsafe._patches.structure import Structure as Structure
    from tritonsafe._patches.types import Fuse as Fuse
    from tritonsafe._patches.types import Guard as Guard
    from tritonsafe._patches.types import InPieces as InPieces
    from tritonsafe._patches.types import Intercept as Intercept
    from tritonsafe._patches.types import Replace as Replace
    from tritonsafe._reporting.repairs import repairs as repairs
    from tritonsafe._status import status as status

#: One row for each module of ops, with its public names. The registry holds the `Op`s in them.
_OPS = {
    "_ops.nonzero": ("masked_select", "nonzero"),
    "_ops.match": ("Matches", "match_boxes"),
    "_ops.pairs": ("best_pairs", "box_pairs", "top_pairs"),
    "_ops.masks": ("encode_masks", "mask_iou"),
    "_ops.reshape": ("reshape", "view"),
    "_ops.index": ("gather", "index", "index_put_", "index_select"),
    "_ops.stack": ("Packed", "Padded", "pack", "stack"),
    "_ops.collate": ("Collate", "collate"),
    "_ops.fused": (),
    "_ops.block_cost": (),
}
_boot.op_modules = [f"tritonsafe.{module}" for module in _OPS]

_EXPORTS = {
    **_OPS,
    "_ops.table": ("register",),
    "_guard.api": ("guard",),
    "_patches.activation": ("activate", "deactivate"),
    "_patches.pieces.in_pieces": ("in_pieces",),
    "_patches.types": ("Fuse", "Guard", "InPieces", "Intercept", "Replace"),
    "_patches.plugins": ("LazyPlugin", "Plugin"),
    "_patches.structure": ("Sites", "Structure"),
    "_reporting.repairs": ("repairs",),
    "_status": ("status",),
}

__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def load_ipython_extension(shell: object) -> None:
    """`%load_ext tritonsafe` guards a notebook's cells: those to come, and the functions so far."""
    from tritonsafe._guard import switch

    switch.guard_notebook()


if not TYPE_CHECKING:
    del TYPE_CHECKING

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                globals()[name] = getattr(__import__(f"tritonsafe.{module}", fromlist=names), name)
                return globals()[name]
        raise AttributeError(f"module 'tritonsafe' has no attribute {name!r}")

    def __dir__() -> "list[str]":
        return sorted({*globals(), *__all__})


_startup.begin()
