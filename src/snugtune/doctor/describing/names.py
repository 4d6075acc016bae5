"""The tables of `names.yaml`."""

from snugtune.doctor.values import table

_NAMES = table("describing/names.yaml")
LOADING, ADAPTING, TRAINING, FLAGS = (_NAMES[name] for name in ("loading", "adapting", "training", "flags"))
TOOLS, OBJECTIVES, GONE = (_NAMES[name] for name in ("tools", "objectives", "gone"))
