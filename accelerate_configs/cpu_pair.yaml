# Two CPU processes, to try a launch with no GPU. Where there is one, add --use_cpu to the command.
# accelerate's MULTI_CPU needs MPI. MULTI_GPU only means that torchrun starts the processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
