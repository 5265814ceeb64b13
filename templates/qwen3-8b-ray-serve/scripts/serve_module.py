from ray.serve.llm import LLMConfig, build_openai_app

chat = LLMConfig(
    model_loading_config={"model_id": "qwen3-8b", "model_source": "Qwen/Qwen3-8B"},
    # One replica for each of inference.yaml's workers.
    deployment_config={"num_replicas": 2},
    engine_kwargs={"tensor_parallel_size": 1, "max_model_len": 16384, "reasoning_parser": "qwen3"},
)

app = build_openai_app({"llm_configs": [chat]})
