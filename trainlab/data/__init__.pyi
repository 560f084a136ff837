from .augment import Augmentation as Augmentation
from .batches import collate as collate
from .fields import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from .fields import open_image as open_image
from .manifest import ManifestEntry as ManifestEntry
from .names import note_crop as note_crop
from .pairs import held_out as held_out
from .shard_pairs import ShardedPairs as ShardedPairs
from .shard_pairs import shards_by_role as shards_by_role

