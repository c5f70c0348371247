"""What the kernel driver publishes in sysfs about a machine with one processor and one GPU."""

from ck_mlir.emulator.chips import CHIP_TABLE

GPU_ID = 1000
MEMORY_BYTES = 16 * 2**30

_FIRST_SIMD = 0x80001000
_SYSTEM_MEMORY, _VISIBLE_VIDEO_MEMORY = 0, 1
_PCI_EXPRESS = 2
_GPU_DATA_CACHE = 9
# Bits of a node's capabilities. With the last, ROCm pins host memory at its own address.
_AQL_DOORBELLS, _WATCH_POINTS, _SRAM_ECC, _SHARED_VIRTUAL_MEMORY = 0x2000, 0x280, 1 << 26, 1 << 27


def write(folder, chip):
    files = {
        "generation_id": 1,
        "system_properties": {"platform_oem": 0, "platform_id": 0, "platform_rev": 0},
        **_node(0, 0, _SYSTEM_MEMORY, {"cpu_cores_count": 2, "max_engine_clk_ccompute": 3000}),
        **_node(1, GPU_ID, _VISIBLE_VIDEO_MEMORY, _gpu(CHIP_TABLE[chip])),
        "nodes/1/caches/0/properties": {
            "processor_id_low": _FIRST_SIMD,
            "level": 1,
            "size": 32,
            "cache_line_size": 128,
            "type": _GPU_DATA_CACHE,
        },
    }
    for name, content in files.items():
        lines = [f"{key} {value}" for key, value in content.items()] if isinstance(content, dict) else [content]
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))


def _node(number, gpu_id, heap, properties):
    link = {"type": _PCI_EXPRESS, "node_from": number, "node_to": 1 - number, "weight": 20, "flags": 1}
    return {
        f"nodes/{number}/gpu_id": gpu_id,
        f"nodes/{number}/properties": {"mem_banks_count": 1, "io_links_count": 1, **properties},
        f"nodes/{number}/mem_banks/0/properties": {"heap_type": heap, "size_in_bytes": MEMORY_BYTES, "width": 64},
        f"nodes/{number}/io_links/0/properties": link,
    }


def _gpu(chip):
    """A small one, of 32 compute units."""
    major, minor, stepping = int(chip.name[3:-2]), int(chip.name[-2], 16), int(chip.name[-1], 16)
    is_cdna = major == 9
    simds = 4 if is_cdna else 2
    return {
        "gfx_target_version": 10000 * major + 100 * minor + stepping,
        "capability": _AQL_DOORBELLS | _WATCH_POINTS | _SHARED_VIRTUAL_MEMORY | _SRAM_ECC * is_cdna,
        "vendor_id": 0x1002,
        "device_id": 1,
        "unique_id": 1,
        "location_id": 256,
        "drm_render_minor": 128,
        "fw_version": 1000,
        "sdma_fw_version": 100,
        "num_xcc": 1,
        "array_count": 4,
        "simd_arrays_per_engine": 1,
        "cu_per_simd_array": 8,
        "simd_per_cu": simds,
        "simd_count": 32 * simds,
        "simd_id_base": _FIRST_SIMD,
        "wave_front_size": chip.wave_size,
        "max_waves_per_simd": 8 if is_cdna else 16,
        "max_slots_scratch_cu": 32,
        "lds_size_in_kb": chip.lds_bytes // 1024,
        "caches_count": 1,
        "max_engine_clk_fcompute": 2100,
        "num_cp_queues": 24,
        "num_sdma_engines": 2,
        "num_sdma_queues_per_engine": 8,
    }
