"""Keys of real params files that are accepted, and listed in the log as having no effect."""

# Settings of the vendor's hardware and cluster, of multi-GPU runs, and leftovers from TensorFlow.
_RUN = """
    appliance autogen_policy credentials_path cs_ip debug_args debug_args_path disable_version_check
    dist_addr dist_backend fabric_config_file ini init_method job_labels job_priority job_time_sec
    keep_checkpoint_max lazy_initialization log_step_count_steps main_process_id mgmt_address mgmt_namespace
    mount_dirs multireplica num_act_servers num_replicas num_wgt_servers precision_opt_level python_paths
    save_checkpoint_steps save_summary_steps service_dir show_debug_metrics sync_batchnorm tf_summary
    transfer_processes use_appliance_data use_cs_grad_accum ws_summary wsc_log_level
"""
_MODEL = """
    allow_multireplica attention_kernel attention_softmax_fp32 boundary_casting enable_vts fp16_type
    precision_opt_level tf_summary use_bfloat16 use_cs_grad_accum ws_summary
"""
_INPUT = """
    buckets enable_vts fp16_type mixed_precision use_bfloat16 use_multiple_workers use_worker_cache
"""

IDLE_RUN_KEYS = frozenset(_RUN.split())
IDLE_MODEL_KEYS = frozenset(_MODEL.split())
IDLE_INPUT_KEYS = frozenset(_INPUT.split())
