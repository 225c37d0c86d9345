# ZeRO-3 on two CPU processes, with even the smallest weight sharded. Launch from the repository's root.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: accelerate_configs/cpu_pair_zero3.json
  zero3_init_flag: true
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
