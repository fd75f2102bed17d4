/* The inner loops of a scan. Each has a definition in plain Python, which is named above it and
 * runs when this module is not built. Arrays are C-contiguous NumPy arrays, or bytes.
 *
 * The loops read untrusted input, so every length is checked before the GIL is released.
 * `make test-kernel` compares them with Python under AddressSanitizer and UBSan.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>
/* OpenSSL 3 deprecates SHA256_Init for EVP, whose set-up costs as much as a short message. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

typedef uint8_t u8;
typedef Py_ssize_t size;

#define DIGEST 32
/* Getting the GIL back can take milliseconds, so a loop over less than this keeps it. */
#define WORTH_THE_GIL 4096

static PyThreadState *release_gil_for(size bytes) {
    return bytes < WORTH_THE_GIL ? NULL : PyEval_SaveThread();
}

static void take_gil(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

static int require(int condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static int is_array_of(const Py_buffer *array, size item) {
    return array->len % item == 0 && (array->len == 0 || (uintptr_t)array->buf % item == 0);
}

static void release(Py_buffer **buffers) {
    while (*buffers) PyBuffer_Release(*buffers++);
}
#define RELEASE(...) release((Py_buffer *[]){__VA_ARGS__, NULL})

static void sha256(const u8 *head, size head_size, const u8 *rest, size rest_size, u8 *digest) {
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, head, head_size);
    SHA256_Update(&context, rest, rest_size);
    SHA256_Final(digest, &context);
}

/* ---- SHA-256(parent + block): `sha256_chain` in schemes/chains.py ---- */

static const char HEX[] = "0123456789abcdef";

static PyObject *sha256_chain(PyObject *module, PyObject *arguments) {
    Py_buffer root, data;
    size step;
    int parent_in_hex;
    if (!PyArg_ParseTuple(arguments, "y*y*np", &root, &data, &step, &parent_in_hex)) return NULL;
    PyObject *keys = NULL;
    if (require(step > 0 && root.len <= DIGEST, "bad step or root")) {
        size count = data.len / step + (data.len % step > 0);
        keys = PyBytes_FromStringAndSize(NULL, count * DIGEST);
    }
    if (keys) {
        u8 *key = (u8 *)PyBytes_AS_STRING(keys), hex[2 * DIGEST];
        const u8 *parent = root.buf, *block = data.buf;
        size parent_size = root.len;
        PyThreadState *thread = release_gil_for(data.len);
        for (size left = data.len; left > 0; key += DIGEST) {
            size length = Py_MIN(step, left);
            for (size i = 0; parent_in_hex && i < parent_size; i++) {
                hex[2 * i] = HEX[parent[i] >> 4];
                hex[2 * i + 1] = HEX[parent[i] & 15];
            }
            sha256(parent_in_hex ? hex : parent, parent_size << parent_in_hex, block, length, key);
            parent = key, parent_size = DIGEST, block += length, left -= length;
        }
        take_gil(thread);
    }
    RELEASE(&root, &data);
    return keys;
}

/* ---- hash((parent, tokens, extra)): `Algorithm.chain` in schemes/chains.py ----
 *
 * Each `put_` function writes at `out`, and returns the end of what it wrote. Python encodes
 * `extra` and all else that follows the last token, and passes that as the tail.
 */

#define PICKLE_FRAME_START 11 /* PROTO 5, FRAME, and the frame's length in 8 bytes */
#define MOST_HEAD_BYTES 64    /* all that precedes the first token */
#define MOST_TOKEN_BYTES 7

static u8 *put_little_endian(u8 *out, uint64_t value, int bytes) {
    for (int i = 0; i < bytes; i++) *out++ = (u8)(value >> 8 * i);
    return out;
}

static u8 *put_pickle_token(u8 *out, uint32_t value) {
    if (value >> 31) { /* LONG1, with a fifth byte for the sign */
        *out++ = 0x8a, *out++ = 5;
        return put_little_endian(out, value, 5);
    }
    /* BININT1, BININT2 or BININT. Token ids look random, so a branch would be mispredicted. */
    int width = (value > 0xff) + (value > 0xffff);
    *out = "KMJ"[width];
    put_little_endian(out + 1, value, 4);
    return out + 1 + (1 << width);
}

static u8 *put_cbor_head(u8 *out, int major_type, uint64_t value) {
    int width = (value > 0xff) + (value > 0xffff) + (value > 0xffffffff);
    *out++ = (u8)(major_type << 5 | (value < 24 ? value : 24u + width));
    for (int i = value < 24 ? 0 : 1 << width; i-- > 0;) *out++ = (u8)(value >> 8 * i);
    return out;
}

static u8 *put_bytes(u8 *out, const u8 *bytes, size length) {
    memcpy(out, bytes, length);
    return out + length;
}

/* A key as the unsigned big-endian integer that some releases hash in its place. */
static u8 *put_integer(u8 *out, const u8 *key, size length, int is_cbor) {
    while (length > 0 && *key == 0) key++, length--;
    uint64_t small = 0;
    for (size i = 0; i < length && length <= 8; i++) small = small << 8 | key[i];
    if (is_cbor && length <= 8) return put_cbor_head(out, 0, small);
    if (is_cbor) return put_bytes(put_cbor_head(put_cbor_head(out, 6, 2), 2, length), key, length);
    if (length <= 4) return put_pickle_token(out, (uint32_t)small);
    int needs_sign_byte = *key >> 7;
    *out++ = 0x8a, *out++ = (u8)(length + needs_sign_byte);
    while (length > 0) *out++ = key[--length];
    if (needs_sign_byte) *out++ = 0;
    return out;
}

typedef struct {
    size block_size, key_size, skip;
    int is_cbor, is_integer;
    Py_buffer tail;
} Format;

static u8 *put_message(u8 *start, const Format *f, const u8 *parent, const uint32_t *tokens) {
    u8 *out = f->is_cbor ? put_cbor_head(start, 4, 3) : start + PICKLE_FRAME_START;
    if (f->is_integer) {
        out = put_integer(out, parent, f->key_size, f->is_cbor);
    } else if (f->is_cbor) {
        out = put_bytes(put_cbor_head(out, 2, f->key_size), parent, f->key_size);
    } else { /* SHORT_BINBYTES, then MEMOIZE */
        *out++ = 'C', *out++ = (u8)f->key_size;
        out = put_bytes(out, parent, f->key_size);
        *out++ = 0x94;
    }
    const uint32_t *end = tokens + f->block_size;
    if (f->is_cbor) {
        out = put_cbor_head(out, 4, f->block_size);
        while (tokens < end) out = put_cbor_head(out, 0, *tokens++);
        return put_bytes(out, f->tail.buf, f->tail.len);
    }
    if (f->block_size > 3) *out++ = '('; /* MARK. A shorter tuple has an opcode of its own. */
    while (tokens < end) out = put_pickle_token(out, *tokens++);
    out = put_bytes(out, f->tail.buf, f->tail.len);
    memcpy(start, "\x80\x05\x95", 3);
    put_little_endian(start + 3, out - start - PICKLE_FRAME_START, 8);
    return out;
}

/* For hashes other than SHA-256. It needs the GIL. */
static int call_hash(PyObject *function, const u8 *message, size length, const Format *f, u8 *key) {
    PyObject *digest = PyObject_CallFunction(function, "y#", message, length);
    if (!digest) return 0;
    int fits = PyBytes_Check(digest) && PyBytes_GET_SIZE(digest) >= f->skip + f->key_size;
    if (fits) memcpy(key, PyBytes_AS_STRING(digest) + f->skip, f->key_size);
    Py_DECREF(digest);
    return require(fits, "bad digest");
}

static PyObject *tuple_chain(PyObject *module, PyObject *arguments) {
    Py_buffer root, tokens;
    Format f;
    PyObject *hash, *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "y*y*ny*ppnO", &root, &tokens, &f.block_size, &f.tail,
                          &f.is_cbor, &f.is_integer, &f.skip, &hash))
        return NULL;
    f.key_size = root.len;
    u8 *message = NULL;
    size count = 0;
    if (require(is_array_of(&tokens, 4), "bad tokens") &&
        require(f.block_size > 0 && f.block_size <= 1 << 24, "bad block size") &&
        require(f.key_size > 0 && f.skip >= 0 && f.skip <= DIGEST - f.key_size, "bad key size")) {
        count = tokens.len / 4 / f.block_size;
        message = PyMem_Malloc(MOST_HEAD_BYTES + MOST_TOKEN_BYTES * f.block_size + f.tail.len);
        keys = message ? PyBytes_FromStringAndSize(NULL, count * f.key_size) : PyErr_NoMemory();
    }
    if (keys) {
        u8 *key = (u8 *)PyBytes_AS_STRING(keys), digest[DIGEST];
        const u8 *parent = root.buf;
        PyThreadState *thread = release_gil_for(hash == Py_None ? tokens.len : 0);
        for (size block = 0; block < count; block++, parent = key, key += f.key_size) {
            const uint32_t *own = (const uint32_t *)tokens.buf + block * f.block_size;
            size length = put_message(message, &f, parent, own) - message;
            if (hash == Py_None) {
                sha256(message, length, NULL, 0, digest);
                memcpy(key, digest + f.skip, f.key_size);
            } else if (!call_hash(hash, message, length, &f, key)) {
                Py_CLEAR(keys);
                break;
            }
        }
        take_gil(thread);
    }
    PyMem_Free(message);
    RELEASE(&root, &tokens, &f.tail);
    return keys;
}

/* ---- A JSON array of token ids: `parse_record` in evidence/requests/record.py ---- */

#define IN_EACH_BYTE(byte) (0x0101010101010101u * (byte))

/* Reads up to 7 digits out of 8 bytes. A loop would mispredict where each id ends. */
static uint64_t read_few_digits(const u8 **text) {
    uint64_t word = 0;
    for (int i = 0; i < 8; i++) word |= (uint64_t)(*text)[i] << 8 * i;
    word ^= IN_EACH_BYTE('0');
    uint64_t others = (word | (word + IN_EACH_BYTE(0x76))) & IN_EACH_BYTE(0x80); /* above 9 */
    int digits = __builtin_ctzll(others | 1ull << 63) / 8;
    *text += digits;
    word = word << 8 << 8 * (7 - digits); /* Now join neighbours: digits, pairs, then fours. */
    word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
    word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
    return (word * 10000 + (word >> 32)) & 0xffffffff;
}

/* Reads `text`, which is all between the brackets. Returns how many ids it has, or -1 if it is
 * anything but 32-bit ids with "," or ", " between them. */
static size read_tokens(const u8 *text, const u8 *end, uint32_t *tokens) {
    for (size count = 0;;) {
        const u8 *first = text;
        uint64_t value = end - text >= 8 ? read_few_digits(&text) : 0;
        for (; text < end && (u8)(*text - '0') < 10; text++) value = value * 10 + (*text - '0');
        size digits = text - first;
        if (digits == 0 || digits > 10 || value >> 32 || (digits > 1 && *first == '0')) return -1;
        tokens[count++] = (uint32_t)value;
        if (text == end) return count;
        if (*text++ != ',') return -1;
        text += text < end && *text == ' ';
    }
}

static PyObject *parse_tokens(PyObject *module, PyObject *arguments) {
    Py_buffer text;
    if (!PyArg_ParseTuple(arguments, "y*", &text)) return NULL;
    PyObject *tokens = PyBytes_FromStringAndSize(NULL, 4 * (text.len / 2 + 1));
    if (tokens) {
        const u8 *start = text.buf;
        PyThreadState *thread = release_gil_for(text.len);
        size count = read_tokens(start, start + text.len, (uint32_t *)PyBytes_AS_STRING(tokens));
        take_gil(thread);
        _PyBytes_Resize(&tokens, 4 * Py_MAX(count, 0));
    }
    RELEASE(&text);
    return tokens;
}

/* ---- Where lines end: `line_ends` in files/text.py ---- */

static PyObject *line_ends(PyObject *module, PyObject *arguments) {
    const char *text;
    size length, count = 0, room = 1024;
    if (!PyArg_ParseTuple(arguments, "y#", &text, &length)) return NULL;
    PyObject *ends = PyBytes_FromStringAndSize(NULL, 8 * room);
    for (const char *at = text; ends && (at = memchr(at, '\n', text + length - at)); at++) {
        if (count == room && _PyBytes_Resize(&ends, 8 * (room *= 2)) < 0) return NULL;
        ((int64_t *)PyBytes_AS_STRING(ends))[count++] = at - text;
    }
    if (ends) _PyBytes_Resize(&ends, 8 * count);
    return ends;
}

/* ---- Names that differ only in their key: `Layout.parse` in stores/layout.py ---- */

static u8 nibbles[256]; /* the value of a lower-case hex digit, and 0xff for any other byte */

/* `digit` says for each column which hex digit of the key it holds, or is -1 where the name must
 * equal `text`. The whole key begins at column `at`, and earlier columns may repeat its digits. */
static int read_name(const u8 *name, const u8 *text, const int8_t *digit, size width, size at,
                     size repeats_from, size key_size, u8 *key) {
    u8 differences = 0, seen = 0;
    for (size i = 0; i < width; i++) differences |= (name[i] ^ text[i]) & -(digit[i] < 0);
    for (size i = repeats_from; i < at; i++)
        if (digit[i] >= 0) differences |= name[i] ^ name[at + digit[i]];
    for (size i = 0; i < key_size; i++) {
        u8 high = nibbles[name[at + 2 * i]], low = nibbles[name[at + 2 * i + 1]];
        seen |= high | low;
        key[i] = (u8)(high << 4 | low);
    }
    return !differences && seen < 16;
}

static PyObject *read_names(PyObject *module, PyObject *arguments) {
    Py_buffer data, starts, text, digits, keys, fits;
    size at, key_size;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*nnw*w*", &data, &starts, &text, &digits, &at,
                          &key_size, &keys, &fits))
        return NULL;
    const int64_t *start = starts.buf;
    const int8_t *digit = digits.buf;
    size count = fits.len, width = text.len, repeats_from = 0;
    int is_valid = is_array_of(&starts, 8) && starts.len / 8 == count && digits.len == width &&
                   key_size > 0 && key_size <= DIGEST && keys.len == count * key_size &&
                   at >= 0 && at <= width - 2 * key_size;
    for (size i = 0; is_valid && i < width; i++) is_valid = digit[i] < 2 * key_size;
    for (size i = 0; is_valid && i < count; i++)
        is_valid = start[i] >= 0 && start[i] <= data.len - width;
    if (require(is_valid, "bad template or lines")) {
        while (repeats_from < at && digit[repeats_from] < 0) repeats_from++;
        PyThreadState *thread = release_gil_for(count * width);
        for (size i = 0; i < count; i++)
            ((u8 *)fits.buf)[i] = read_name((u8 *)data.buf + start[i], text.buf, digit, width, at,
                                            repeats_from, key_size, (u8 *)keys.buf + i * key_size);
        take_gil(thread);
    }
    RELEASE(&data, &starts, &text, &digits, &keys, &fits);
    return is_valid ? Py_NewRef(Py_None) : NULL;
}

/* ---- The table of keys: `fingerprints` and `Numbering` in core/numbering.py ---- */

#define MULTIPLIER 0x9E3779B97F4A7C15u
#define NONE (-1)
#define AHEAD 12 /* Each look-up misses the CPU's cache twice, so fetch for later ones early. */

static PyObject *fingerprints(PyObject *module, PyObject *arguments) {
    Py_buffer keys, prints;
    size width, key_size;
    if (!PyArg_ParseTuple(arguments, "y*nnw*", &keys, &width, &key_size, &prints)) return NULL;
    int is_valid = key_size >= 8 && key_size <= width && is_array_of(&prints, 8) &&
                   prints.len == keys.len / width * 24;
    if (require(is_valid, "bad keys")) {
        PyThreadState *thread = release_gil_for(keys.len);
        for (size row = 0; row < keys.len / width; row++) {
            const u8 *key = (const u8 *)keys.buf + row * width;
            uint64_t *print = (uint64_t *)prints.buf + 3 * row, word;
            memcpy(&print[0], key, 8);
            memcpy(&print[1], key + key_size - 8, 8);
            print[2] = 0;
            for (size start = 8; start < key_size - 8; start += 8) {
                memcpy(&word, key + start, 8);
                print[2] = print[2] * MULTIPLIER + word;
            }
        }
        take_gil(thread);
    }
    RELEASE(&keys, &prints);
    return is_valid ? Py_NewRef(Py_None) : NULL;
}

typedef struct {
    int32_t *slots; /* the number of a row, or NONE */
    uint64_t *rows;
    size slot_count, row_count, words;
} Table;

static size first_slot(const Table *table, const uint64_t *value) {
    uint64_t mixed = 0;
    for (size i = 0; i < table->words; i++) mixed = mixed * MULTIPLIER + value[i];
    return (size)((mixed * MULTIPLIER >> 32) * table->slot_count >> 32);
}

static int32_t look_up(Table *table, const uint64_t *value, int adds) {
    size slot = first_slot(table, value), words = table->words;
    for (size tried = 0; tried < table->slot_count; tried++) {
        int32_t row = table->slots[slot];
        if (row < 0 || row >= table->row_count) {
            if (!adds) break;
            for (size i = 0; i < words; i++) table->rows[table->row_count * words + i] = value[i];
            return table->slots[slot] = (int32_t)table->row_count++;
        }
        uint64_t differences = 0;
        for (size i = 0; i < words; i++) differences |= table->rows[row * words + i] ^ value[i];
        if (!differences) return row;
        if (++slot == table->slot_count) slot = 0;
    }
    return NONE;
}

static void look_up_all(Table *table, const uint64_t *values, size count, int adds, int32_t *out) {
    size words = table->words;
    for (size i = 0; i < count; i++) {
        if (i + 2 * AHEAD < count) {
            __builtin_prefetch(&table->slots[first_slot(table, values + (i + 2 * AHEAD) * words)]);
            int32_t row = table->slots[first_slot(table, values + (i + AHEAD) * words)];
            if (row >= 0 && row < table->row_count) __builtin_prefetch(&table->rows[row * words]);
        }
        out[i] = look_up(table, values + i * words, adds);
    }
}

static PyObject *number(PyObject *module, PyObject *arguments) {
    Py_buffer slots, rows, values, numbers;
    Table table;
    int adds;
    if (!PyArg_ParseTuple(arguments, "w*w*nny*pw*", &slots, &rows, &table.row_count, &table.words,
                          &values, &adds, &numbers))
        return NULL;
    table.slots = slots.buf, table.rows = rows.buf, table.slot_count = slots.len / 4;
    size count = numbers.len / 4, added = adds ? count : 0;
    int is_valid = is_array_of(&slots, 4) && is_array_of(&rows, 8) && is_array_of(&values, 8) &&
                   is_array_of(&numbers, 4) && table.words > 0 && table.words <= 16 &&
                   values.len == count * table.words * 8 && table.slot_count <= INT32_MAX &&
                   table.row_count >= 0 && table.row_count < table.slot_count - added &&
                   table.row_count <= rows.len / 8 / table.words - added;
    if (require(is_valid, "bad table or values")) {
        PyThreadState *thread = release_gil_for(values.len);
        look_up_all(&table, values.buf, count, adds, numbers.buf);
        take_gil(thread);
    }
    RELEASE(&slots, &rows, &values, &numbers);
    return is_valid ? PyLong_FromSsize_t(table.row_count) : NULL;
}

/* ---- The module. `_kernel.pyi` has the functions' signatures. ---- */

static PyMethodDef functions[] = {
    {"sha256_chain", sha256_chain, METH_VARARGS},
    {"tuple_chain", tuple_chain, METH_VARARGS},
    {"parse_tokens", parse_tokens, METH_VARARGS},
    {"line_ends", line_ends, METH_VARARGS},
    {"read_names", read_names, METH_VARARGS},
    {"fingerprints", fingerprints, METH_VARARGS},
    {"number", number, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    memset(nibbles, 0xff, sizeof nibbles);
    for (u8 value = 0; value < 16; value++) nibbles[(u8)HEX[value]] = value;
    return PyModuleDef_Init(&definition);
}
