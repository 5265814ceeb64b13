title: TGI
other_names: [text-generation-inference]
command: [text-generation-launcher]
image: ghcr.io/huggingface/text-generation-inference:3.3.5
# It sets up the libraries and the Python environment, then runs the launcher.
image_program: /tgi-entrypoint.sh
model_flag: model-id
memory_fraction_flag: cuda-memory-fraction
revision_flag: revision
host_flag: hostname
# Replicas on one host would otherwise share this socket, and the port below.
args: {shard-uds-path: "/tmp/tgi-${PORT}"}
internal_port_env: MASTER_PORT
aliases: {quantization: quantize, tensor-parallel-size: num-shard}
boolean_values: [sharded]
parallelism: [num-shard]
uses_every_gpu: true
fractions: [cuda-memory-fraction]
api_key: {env: API_KEY}
api_key_caveat: TGI's launcher hands the key to its router as an argument, where the host's users can read it
busy_gauges: [tgi_batch_current_size, tgi_queue_size]
metrics:
  running: ["tgi_batch_current_size"]
  waiting: ["tgi_queue_size"]
  progress: ["tgi_batch_inference_count"]
tasks: {follows_model: true, chat_flags: [tokenizer-config-path]}
help_flag: --help
speculation:
  # It finds Medusa heads in the model, and otherwise uses n-grams.
  methods: {ngram: ngram, medusa: medusa}
  tokens: speculate
