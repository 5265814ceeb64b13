# NInfer publishes no image, so the host's ninfer-serve runs unless the service names another, or an `image`.
title: NInfer
command: [ninfer-serve]
model_flag: null
model_has_parts: true
uses_every_gpu: true
negation_prefix: no-
# It has no variable for its key.
api_key: {config_flag: config, config_key: server.api_key}
help_flag: --help
env_patterns:
  NINFER_VRAM_BUDGET_MIB: {pattern: "[1-9][0-9]*", fix: write a whole number of MiB above 0}
  NINFER_CUDA_SYNC: {pattern: "spin|blocking|yield|auto", fix: "write spin, blocking, yield or auto"}
  NINFER_KPOOL_INDEXER_BF16: {pattern: "[01]", fix: "write 1 for BF16, or 0 for FP8"}
ranks: {counted_by_template: true}
