"""PDFs written by hand from the specification, and TIFFs of several pages."""

import hashlib
import io
import zlib

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)]
_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
_ID = b"0123456789abcdef"


def page(content="", size=(72, 48), more=""):
    return content, f"/MediaBox [0 0 {size[0]} {size[1]}] {more}"


def filled(colour, size=(72, 48)):
    return page(f"{' '.join(str(level / 255) for level in colour)} rg 0 0 {size[0]} {size[1]} re f", size)


def coloured(count=3):
    return pdf([filled(colour) for colour in COLOURS[:count]])


def pdf(pages, extra=(), catalog="", passwords=None):
    """`extra` are the objects from number 3: a dictionary's entries, alone or with a stream. Passwords: user, owner."""
    first = 3 + len(extra)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    objects = [f"/Type /Catalog /Pages 2 0 R {catalog}", f"/Type /Pages /Count {len(pages)} /Kids [{kids}]", *extra]
    for content, entries in pages:
        objects += [f"/Type /Page /Parent 2 0 R /Contents {len(objects) + 2} 0 R {entries}", ("", content)]
    key, lock = _locked(*passwords) if passwords else (None, "")
    data, places = bytearray(b"%PDF-1.7\n"), []
    for number, body in enumerate(objects, 1):
        places.append(len(data))
        if isinstance(body, str):
            data += f"{number} 0 obj\n<< {body} >>\nendobj\n".encode()
            continue
        stream = zlib.compress(body[1].encode())
        if key:
            stream = _rc4(hashlib.md5(key + number.to_bytes(5, "little")).digest()[:10], stream)
        data += f"{number} 0 obj\n<< {body[0]} /Filter /FlateDecode /Length {len(stream)} >>\nstream\n".encode()
        data += stream + b"\nendstream\nendobj\n"
    table = f"xref\n0 {len(places) + 1}\n0000000000 65535 f \n" + "".join(f"{at:010} 00000 n \n" for at in places)
    trailer = f"trailer\n<< /Size {len(places) + 1} /Root 1 0 R {lock} >>\nstartxref\n{len(data)}\n%%EOF\n"
    return bytes(data) + (table + trailer).encode()


def nested(levels, leaf):
    """A page that draws `leaf` ten to the power of `levels` times."""
    form = "/Type /XObject /Subtype /Form /BBox [0 0 2000 2000]"
    forms = [(f"{form} /Resources << /XObject << /F {n + 4} 0 R >> >>", "/F Do " * 10) for n in range(levels)]
    return pdf([page("/F Do", (2000, 2000), "/Resources << /XObject << /F 3 0 R >> >>")], [*forms, (form, leaf)])


def written(font, codes, extra=(), style=""):
    """A page with one line in a font that is not embedded. `extra` are the objects from number 4."""
    line = f"BT {style} /F 40 Tf 10 15 Td <{codes}> Tj ET"
    return pdf([page(line, (240, 60), "/Resources << /Font << /F 3 0 R >> >>")], [font, *extra])


def composite_font(name, encoding, ordering, more=""):
    descriptor = f"/Type /FontDescriptor /FontName /{name} /Flags 6 /FontBBox [0 -200 1000 900] /StemV 80"
    system = f"/Registry (Adobe) /Ordering ({ordering}) /Supplement 2"
    inner = f"/Subtype /CIDFontType2 /BaseFont /{name} /FontDescriptor << {descriptor} >> /CIDSystemInfo << {system} >>"
    return (
        f"/Type /Font /Subtype /Type0 /BaseFont /{name} /Encoding /{encoding} {more} /DescendantFonts [<< {inner} >>]"
    )


def by_glyph_numbers(text, named=True, style=""):
    """As word processors write text. If `named`, a table says which character each number is."""
    pairs = " ".join(f"<{40 + place:04x}> <{ord(character):04x}>" for place, character in enumerate(text))
    table = f"begincmap 1 begincodespacerange <0000> <ffff> endcodespacerange {len(text)} beginbfchar {pairs} endbfchar"
    font = composite_font("Absent", "Identity-H", "Identity", "/ToUnicode 4 0 R" if named else "")
    return written(font, "".join(f"{40 + place:04x}" for place in range(len(text))), [("", table)], style)


def tiff(pictures, **options):
    file = io.BytesIO()
    pictures[0].save(file, "TIFF", save_all=True, append_images=pictures[1:], **options)
    return file.getvalue()


def _locked(user, owner):
    """The standard security handler, revision 2, with everything forbidden."""
    user, owner = ((password.encode() + _PADDING)[:32] for password in (user, owner))
    owned = _rc4(hashlib.md5(owner).digest()[:5], user)
    key = hashlib.md5(user + owned + (-64).to_bytes(4, "little", signed=True) + _ID).digest()[:5]
    entries = f"/Filter /Standard /V 1 /R 2 /P -64 /O <{owned.hex()}> /U <{_rc4(key, _PADDING).hex()}>"
    return key, f"/Encrypt << {entries} >> /ID [<{_ID.hex()}> <{_ID.hex()}>]"


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    i = j = 0
    result = bytearray()
    for byte in data:
        i = (i + 1) % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)


SLOW = nested(4, "1 0 0 rg 0 0 m 2000 100 l 100 2000 l 2000 2000 l f " * 5)
