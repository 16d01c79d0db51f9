// Attention backward, second half: dk and dv for a tile of keys, with their bias sums.
#include "attention/attention_key_tile.cuh"

// Meets one head's queries.
DEVICE void add_head(KeyTile& keys, const T* qkv, const T* dout, const Tile& tile, const Gradients& g) {
    KeyMemory& memory = dynamic_memory<KeyMemory>();
    Operands<2> operands = key_operands(memory, qkv, dout, tile);
    RecordsCopy records(tile, g, true);
    int first = tile.first_query_step(), end = tile.query_steps();

    records.start(memory.records[first % 2], first);
    operands.start_tile(tile.first_row(), first);
    records.finish(memory.records[first % 2]);
    operands.await_tile();
    for (int step = first; step < end; step++) {
        bool more = step + 1 < end;
        if (more) {
            records.start(memory.records[(step + 1) % 2], step + 1);
            operands.start_step(step + 1);
        }
        if (has_work(tile, step))
            keys.add_step(operands, memory.records[step % 2], tile, step, [](auto&, int) {});
        if (more) {
            records.finish(memory.records[(step + 1) % 2]);
            operands.await_step();
        }
    }
}

KERNEL __launch_bounds__(THREADS, BLOCKS)
    attention_dkv(const T* qkv, const T* dout, const __grid_constant__ Attention a,
                  const __grid_constant__ Gradients g) {
    await_previous_kernel();
    Tile tile(a, blockIdx.x);
    if (tile.empty()) return;

    KeyTile keys;
#pragma unroll 1
    for (int member = 0; member < GROUP; member++) {
        if (member) __syncthreads();  // all are done with the last head's operands
        add_head(keys, qkv, dout, tile.for_member(member), g);
    }

    BiasSums<WIDTH> sums;
    keys.store(tile, g, sums);
    sums.finish(partial_sums(g, tile, tile.slot(tile.index), VALUE));
    clear_partial_sums(g, tile, tile.slot(tile.index), KEY);
}
