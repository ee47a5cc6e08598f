// Reading chunks of a matrix, packed or dense. Elements past the end of a row read as zeros.
#pragma once
#include "fp4/formats.cuh"
#include "fp4/layouts.cuh"
#include "ptx/memory.cuh"

template <int kLength>
struct RowOf {
  static constexpr int kSize = kLength;
  static constexpr int kChunks = ceil_div(kLength, kChunkSize);
  static constexpr int kKTiles = ceil_div(kChunks, kTileChunks);
  static constexpr bool kEndsInHalfChunk = kLength % kChunkSize != 0;  // Only NVFP4's blocks of 16 allow that.

  // `chunk` must lie in one of the row's K tiles, the last of which may be short.
  DEVICE static bool has_chunk_in_k_tile(int chunk) {
    return kChunks % kTileChunks == 0 || chunk < kChunks;
  }

  DEVICE static bool is_whole(int chunk) {
    return !kEndsInHalfChunk || chunk < kChunks - 1;
  }
};

struct PackedArgs {
  const u8* codes;
  const u8* scales;
  i64 code_batch_stride;
  i64 scale_batch_stride;
};

// Points at a row of an FP4 matrix with rows of kLength elements. fp4/tensor_lists.cuh has the other kinds of `Args`.
template <typename FormatType, typename CodeLayout, typename ScaleLayout, int kLength, bool kNarrowScales,
          typename ArgsType = PackedArgs>
struct Packed : RowOf<kLength> {
  using Args = ArgsType;
  using Raw = PackedChunk;
  using Format = FormatType;
  using Codes = CodeLayout;
  using Scales = ScaleLayout;
  using Nibbles = typename Codes::Nibbles;
  static constexpr bool kPacked = true;
  static constexpr bool kRepacked = kSame<Nibbles, RepackedNibbles>;
  static constexpr bool kNarrow = kNarrowScales;

  const u8* codes;
  const u8* scales;

  DEVICE static Packed row(const Args& args, int batch, int row) {
    if constexpr (kSame<Args, PackedArgs>) {
      return Packed{{}, args.codes, args.scales}.matrices_on(args, batch).below(row);
    } else {
      const auto [tensor, own_batch, own_row] = args.locate(batch, row);
      return Packed{{}, tensor.codes, tensor.scales}.matrices_on(tensor, own_batch).below(own_row);
    }
  }

  DEVICE Packed matrices_on(const PackedArgs& args, int matrices) const {
    return {{}, codes + matrices * args.code_batch_stride, scales + matrices * args.scale_batch_stride};
  }

  // `rows` must share no bit with the present row's index.
  DEVICE Packed below(int rows) const {
    return {{}, codes + Codes::row_offset(rows), scales + Scales::row_offset(rows)};
  }

  DEVICE void pin() {
    ::pin(codes);
    ::pin(scales);
  }

  DEVICE const u8* codes_of(int chunk) const {
    return codes + Codes::column_offset(chunk * kChunkBytes);
  }

  DEVICE const u8* scales_of(int chunk) const {
    return scales + Scales::column_offset(chunk * Format::kChunkBlocks);
  }

  template <Reuse kReuse = Reuse::Often>
  DEVICE u32 load_scales(int chunk) const {
    u32 bytes;
    if (Packed::is_whole(chunk)) {
      load_bytes<Format::kChunkBlocks, Scales::kAlignment, Scales::kByteStride, kReuse>(&bytes, scales_of(chunk));
    } else {
      load_bytes<1, 1>(&bytes, scales_of(chunk));
    }
    return bytes;
  }

  // `words` must hold zeros.
  template <Reuse kReuse = Reuse::Often>
  DEVICE void load_codes(u32* words, int chunk) const {
    if (kRepacked || Packed::is_whole(chunk)) {
      load_bytes<kChunkBytes, Codes::kAlignment, Codes::kByteStride, kReuse>(words, codes_of(chunk));
    } else {
      load_bytes<kChunkBytes / 2, Codes::kAlignment, Codes::kByteStride>(words, codes_of(chunk));
    }
  }

  template <Reuse kReuse = Reuse::Often>
  DEVICE PackedChunk load(int chunk) const {
    PackedChunk loaded{};
    load_codes<kReuse>(loaded.words, chunk);
    loaded.scales = load_scales<kReuse>(chunk);
    return loaded;
  }

  // Returns the highest scale byte of a row, where prepare() has recorded one.
  DEVICE static int highest_scale(const Args& args, int batch, int rows, int row) {
    if constexpr (kNarrow) {
      return args.scales[batch * args.scale_batch_stride + Scales::highest_scale_offset(rows, min(row, rows - 1))];
    } else {
      return 0;
    }
  }

  DEVICE void prefetch(int chunk) const {
    prefetch_to_l2(codes_of(chunk));
    prefetch_to_l2(scales_of(chunk));
  }
};

// Points at a row of a float matrix. kVectors says that rows are contiguous and start on 16-byte boundaries.
template <typename ElementType, int kLength, bool kVectors>
struct Dense : RowOf<kLength> {
  using Args = View;
  using Element = ElementType;
  using Storage = typename Element::Storage;
  static constexpr bool kPacked = false;
  static constexpr int kWords = kChunkSize * sizeof(Storage) / 4;

  struct Raw {
    u32 words[kWords];
  };

  const Storage* elements;
  i64 stride;

  DEVICE static Dense row(const Args& args, int batch, int row) {
    return {{}, args.at<Storage>(batch, row), kVectors ? 1 : args.column_stride};
  }

  DEVICE void pin() {
    ::pin(elements);
  }

  DEVICE Raw load(int chunk) const {
    Raw raw{};
    const Storage* first = elements + i64(chunk) * kChunkSize * stride;
    load_half(raw.words, first);
    if (Dense::is_whole(chunk)) {
      load_half(raw.words + kWords / 2, first + kChunkSize / 2 * stride);
    }
    return raw;
  }

  DEVICE static Pairs pairs(const Raw& raw) {
    static_assert(kWords == kChunkPairs);
    Pairs pairs;
    UNROLL
    for (int i = 0; i < kChunkPairs; i++) {
      pairs.pair[i] = raw.words[i];
    }
    return pairs;
  }

  DEVICE static Floats floats(const Raw& raw) {
    if constexpr (kSame<Element, Fp32>) {
      Floats floats;
      UNROLL
      for (int i = 0; i < kChunkSize; i++) {
        floats.value[i] = __uint_as_float(raw.words[i]);
      }
      return floats;
    } else {
      return to_floats<Element>(pairs(raw));
    }
  }

 private:
  DEVICE void load_half(u32* words, const Storage* first) const {
    if constexpr (kVectors) {
      load_bytes<kWords * 2, 16>(words, reinterpret_cast<const u8*>(first));
    } else {
      UNROLL
      for (int i = 0; i < kWords / 2; i++) {
        if constexpr (kSame<Element, Fp32>) {
          words[i] = __float_as_uint(first[i * stride]);
        } else {
          words[i] = first[2 * i * stride] | u32(first[(2 * i + 1) * stride]) << 16;
        }
      }
    }
  }
};
