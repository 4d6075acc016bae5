# --gpu 4xA100-80GB --model Llama-2-7b-hf
CARDS=4
BATCH=${BATCH:-4}

torchrun --nproc_per_node=$CARDS run_clm.py \
  --model_name_or_path meta-llama/Llama-2-7b-hf \
  --dtype bfloat16 --bf16 \
  --block_size 2048 \
  --per_device_train_batch_size "$BATCH" \
  --gradient_accumulation_steps $((16 / (BATCH * CARDS))) \
  --activation_checkpointing true \
  --learning_rate 2e-5 \
  --fsdp "full_shard auto_wrap" 2>&1 | tee train.log
