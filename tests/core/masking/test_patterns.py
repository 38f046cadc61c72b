import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import PerdureError
from perdure.core.masking import Masking
from perdure.core.masking.placeholders import PlaceholderMasker

mask_text = Masking().mask_text
# Built at run time to avoid false positives from secret scanners.
FILLER = "a1B2c3D4e5F6g7H8i9J0" * 2

SECRETS = [
    *(
        ("card number", "Pay with {}, please.", card)
        for card in (
            *("4111111111111111", "4111 1111 1111 1111", "4111-1111-1111-1111", "4111\u00a01111\u00a01111\u00a01111"),
            *("3782 822463 10005", "378282246310005", "5555555555554444", "2223003122003222", "6011111111111117"),
            *(
                "3056 930902 5904",
                "6200000000000005",
                "".join(chr(0xFF10 + int(digit)) for digit in "4111111111111111"),
            ),
        )
    ),
    ("card number", "{} 12/27", "4111 1111 1111 1111"),
    ("card number", "{} 123", "4111 1111 1111 1111"),
    ("card number", "In 2024 {}.", "4111 1111 1111 1111"),
    ("card number", "for my order {}", "4111 1111 1111 1111"),
    ("card number", "我的卡号是{}谢谢", "4111111111111111"),
    ("card number", '{{"note": "card:\\n{}"}}', "4111111111111111"),
    ("card number", "7,{},x", "4111111111111111"),
    ("national id", "It is {}.", "536-22-8745"),
    ("national id", "My SSN is {}", "536228745"),
    ("national id", "social security number: {}", "536 22 8745"),
    ("national id", "号码{}。", "11010519491231002X"),
    ("national id", "NI {}", "AB 12 34 56 C"),
    ("national id", "DNI {}", "12345678Z"),
    ("national id", "CPF {}", "529.982.247-25"),
    ("national id", "passport no. {} expires soon", "X1234567"),
    ("password", "My password is {}.", "hunter2"),
    ("password", "my password is {} and I live in Oslo", "sunshine"),
    ("password", "The password for my bank account is {}", "Tr0ub4dor&3!"),
    ("password", "I changed my password to {}", "hunter22"),
    ("password", "Password: {}", "darling"),
    ("password", 'passphrase is "{}"', "correct horse battery"),
    ("password", "DB_PASSWORD={}\nPORT=5432", "s3cret"),
    ("password", '{{"password": "{}", "user": "bo"}}', 'a b\\"c'),
    ("password", "postgresql://bo:{}@db/shop", "p@ss"),
    ("password", "My PIN is {}", "4821"),
    ("password", "cvv {}", "123"),
    ("password", "我的密码是{}。", "abc12345"),
    *(("key", "Use {} for it", prefix + FILLER) for prefix in ("sk-", "sk-ant-api03-", "sk_live_", "ghp_", "xoxb-")),
    ("key", "id {}", "AKIA" + "IOSFODNN7EXAMPLE"),
    ("key", "Authorization: Bearer {}", FILLER),
    ("key", "{}", f"eyJ{FILLER}.{FILLER}.{FILLER}"),
    ("key", "my API key is {}", "9f8e7d6c5b4a"),
    ("key", "aws_secret_access_key = {}", FILLER),
    ("key", "a\n{}\nb", f"-----BEGIN RSA PRIVATE {'KEY'}-----\n{FILLER}\n-----END RSA PRIVATE KEY-----"),
]


@pytest.mark.parametrize(("kind", "template", "secret"), SECRETS)
def test_a_secret_is_replaced_by_its_kind_and_the_rest_is_kept(kind, template, secret):
    masked = mask_text(template.format(secret))
    assert masked == template.format(f"[{kind}]")
    assert mask_text(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        *("Where is ORD-123456?", "ORD-4111111111111111", "order number 4111111111111111", "order 112-4567890-1234567"),
        *("4111 1111 1111 1112", "1234567890123452", "order 536-22-8745", "9400111899223197428490", "536228745"),
        *("2026-05-01 09:30:00", "20260501093000", "1767225600000", "+1 415-555-0132", "+4915112345678"),
        *("0.4111111111111111", "1,234,567.89", "ISBN 978-3-16-148410-0", "192.168.100.200", "110105194912310021"),
        *("123e4567-e89b-12d3-a456-426614174000", "https://shop.example:8443/a@b", "passport 2031-05-01"),
        *(
            "I forgot my password.",
            "My password is not working",
            "The password is expired",
            "reset my password to log in",
        ),
        *("How do I get an API key?", "The API key is missing", "max_tokens: 100000", "The secret is patience"),
        *(
            "a task-oriented-dialogue-system-design",
            "the pin is bent",
            "spin 1234",
            "我的密码是什么",
            "the bearer of news",
        ),
    ],
)
def test_ordinary_numbers_and_talk_about_secrets_are_not_masked(text):
    assert mask_text(text) == text


def test_json_is_masked_by_its_values_and_the_names_of_its_fields():
    value = {"card": 4111111111111111, "order_id": "4111111111111111", "n": [1, None, True, "pin: 1234"]}
    value |= {"user": {"password": "open", "api_key": "k", "ssn": "536228745", "phone": "415 555 0132"}}
    assert Masking().mask_value(value) == {
        "card": "[card number]",
        "order_id": "4111111111111111",
        "n": [1, None, True, "pin: [password]"],
        "user": {"password": "[password]", "api_key": "[key]", "ssn": "[national id]", "phone": "415 555 0132"},
    }


def test_custom_patterns_extend_the_builtin_ones():
    text = "PT-123456 pays with 4111111111111111"
    assert Masking({"patient id": r"PT-\d{6}"}).mask_text(text) == "[patient id] pays with [card number]"


def test_disabled_masking_changes_nothing():
    text = "PT-123456 pays with 4111111111111111"
    assert Masking(enabled=False).mask_text(text) == text
    assert Masking(enabled=False).mask_value({"password": text}) == {"password": text}


def test_a_bad_pattern_is_named():
    with pytest.raises(PerdureError, match="'ticket' is not a regular expression"):
        Masking({"ticket": "("})


@pytest.mark.parametrize(
    "repeated_text", ["1", "1111 ", "a", " ", "pin=", "token:", "sk-", "eyJ", "://a:", "password is '", "pwd "]
)
def test_long_repetitive_text_does_not_hang(repeated_text):
    """At this length, a quadratic pattern would exceed the test timeout."""
    assert mask_text(repeated_text * (200_000 // len(repeated_text)) + "\n\n4111111111111111").endswith(
        "\n[card number]"
    )


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(), st.text())
def test_a_card_is_hidden_whatever_surrounds_it(before, after):
    assert "4111 1111" not in mask_text(f"{before} 4111 1111 1111 1111 {after}")


@pytest.mark.parametrize(
    "text",
    [
        *(
            "IBAN DE88 2651 6835 7569 7322 82",
            "pay to de88 2651 6835 7569 7322 82.",
            "FR76 4111 1111 1111 1111 2345 678",
        ),
        *(
            "4006381333931",
            "4222222222222",
            "4111111111111111110",
            "9400 4111 1111 1111 1111 90",
            "SKU-4111111111111111",
        ),
        *('{"messageId": 4111111111111111}', "user 4111111111111111", "https://x.example/p/4111111111111111"),
        *("Bengaluru, PIN 560001", "PIN code: 560001", "token = lexer.next_token()", "password: SecretStr"),
        *("password: Optional[str] = None", "password = os.environ['PW']", "connect(password=password)"),
        *(
            "self.token = new_token",
            "api_key = settings.api_key",
            "password: ${DB_PASSWORD}",
            'password: "{{ vault }}"',
        ),
        *(
            '"next_page_token": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA"',
            "cache[key]",
            "if token == 'abc123':",
            "PWD=/home/bo",
        ),
    ],
)
def test_ids_addresses_and_source_code_are_not_masked(text):
    assert mask_text(text) == text


def test_random_ids_are_not_masked_in_a_table_or_a_list():
    rng = random.Random(1)
    for low, high in ((10**12, 10**13), (10**15, 10**16), (10**18, 2**63)):
        ids = [rng.randrange(low, high) for _ in range(2000)]
        table = "\n".join(f"{id},blue" for id in ids)
        assert mask_text(table) == table
        for value in (ids, [{"id": id} for id in ids], {"authorization": "approved", "pin": "yes"}):
            assert Masking().mask_value(value) == value


@pytest.mark.parametrize(
    ("text", "is_certain"),
    [
        *(
            ("My card is 4111 1111 1111 1111", True),
            ("4111111111111111 is my Visa", True),
            ("card 4222222222222", True),
        ),
        *((f"sk-{FILLER}", True), (f"api_key: ghp_{FILLER}", True), ("See 4111 1111 1111 1111", False)),
        *(
            ("My card is lost. See 4111111111111111", False),
            ("gift card 4111111111111111", False),
            ("pwd=a1b2c3d4", False),
        ),
    ],
)
def test_only_a_known_format_or_a_labelled_card_number_is_certain(text, is_certain):
    masker = PlaceholderMasker({}, True, "salt")
    masker.mask_text(text)
    assert [secret.is_certain for secret in masker.unsaved_secrets.values()] == [is_certain]


@pytest.mark.parametrize("name", ["secret", "is_secret", "has_password", "requires_pin", "api_key", "resetPassword"])
@pytest.mark.parametrize("flag", ["no", "Yes", "false", "N/A", "not set", "required", "****", 0, 1, False])
def test_a_flag_under_the_name_of_a_secret_is_unchanged(name, flag):
    assert Masking().mask_value({name: flag}) == {name: flag}
    assert Masking().mask_text(json.dumps({name: flag})) == json.dumps({name: flag})


def test_a_field_that_only_starts_like_a_flag_is_masked():
    fields = {"is_secret": "partly", "hashed_password": "opensesame", "issuer_secret": "opensesame"}
    assert Masking().mask_value(fields) == {
        "is_secret": "partly",
        "hashed_password": "[password]",
        "issuer_secret": "[key]",
    }
