"""Upper limits for the keys that size a job. They are far above real use; see docs/limits.md."""

_KEYS = {
    4_096: "num_workers num_workers_per_csx prefetch_factor",
    65_536: "num_stages num_heads num_segments",
    2**20: """
        d_ff d_kv d_model extra_ids filter_size grad_accum_steps hidden_size hidden_sizes
        num_documents_to_concatenate relative_attention_num_buckets
    """,
    2**24: """
        batch_size local_attn_ctx max_position_embeddings max_predictions_per_seq max_sequence_length
        micro_batch_size num_labels position_embedding_offset src_max_position_embeddings
        tgt_max_position_embeddings
    """,
    2**26: "src_vocab_size tgt_vocab_size vocab_size",
    2**63 - 1: "eval_steps max_steps num_epochs num_steps steps_per_epoch",
}
CEILINGS = {key: ceiling for ceiling, keys in _KEYS.items() for key in keys.split()}
