"""Token verification, and the mapping of claims to a `Caller`."""

import json
import time

import jwt
import pytest

from perdure.core.settings import Settings
from perdure.server.errors import HttpError
from perdure.server.tokens import TokenVerifier
from tests.support.api_server import SECRET, create_token

ZITADEL_ROLES = "urn:zitadel:iam:org:project:roles"
ZITADEL_ORGANIZATION = "urn:zitadel:iam:user:resourceowner:id"
# The mappings of docs/guides/sign-in.md, each with a person's claims and what makes them a machine's.
PROVIDERS = {
    "auth0": (
        {"tenant": "org_id", "roles": "https://example.com/roles"},
        {"sub": "kim", "org_id": "acme", "https://example.com/roles": ["finance"]},
        {"gty": "client-credentials"},
    ),
    "entra": (
        {"sub": "oid", "tenant": "tid"},
        {"sub": "pairwise", "oid": "kim", "tid": "acme", "roles": ["finance"]},
        {"idtyp": "app"},
    ),
    "keycloak": (
        {"tenant": {"value": "acme"}, "roles": "realm_access.roles"},
        {"sub": "kim", "tenant": "forged", "realm_access": {"roles": ["finance", "user"]}},
        {"preferred_username": "service-account-bank"},
    ),
    "okta": (
        {"tenant": {"value": "acme"}, "roles": "groups"},
        {"ver": 1, "sub": "kim", "uid": "00u1", "cid": "0oa1", "groups": ["finance"]},
        {"sub": "0oa1"},
    ),
    "cognito": (
        {"tenant": "tenant", "roles": "cognito:groups"},
        {"sub": "kim", "tenant": "acme", "token_use": "access", "client_id": "1ex", "cognito:groups": ["finance"]},
        {"client_id": "kim"},
    ),
    "zitadel": (
        {"tenant": {"value": "acme"}, "roles": ZITADEL_ROLES},
        {"sub": "kim", "client_id": "2001@shop", ZITADEL_ROLES: {"finance": {"100": "acme.example"}}},
        {"client_id": "bank"},
    ),
}


async def verify_claims(claims, mapping=None, **settings):
    tokens = TokenVerifier(Settings(auth_secret=SECRET, auth_claims=mapping and json.dumps(mapping), **settings))
    return await tokens.verify_token(jwt.encode({"exp": time.time() + 60, **claims}, jwt.Key.load(SECRET, "HS256")))


@pytest.mark.parametrize("name", PROVIDERS)
async def test_a_providers_claims_are_mapped(name):
    mapping, claims, machine_claims = PROVIDERS[name]
    person = await verify_claims(claims, mapping)
    assert person.user == "kim"
    assert person.tenant == "acme"
    assert person.roles == {"finance"}
    assert person.is_machine is False
    assert (await verify_claims(claims | machine_claims, mapping)).is_machine


@pytest.mark.parametrize(
    ("claims", "error_pattern"),
    [
        ({"tenant": None}, "no tenant"),
        ({"sub": ""}, "no sub"),
        ({"tenant": ["a", "b"]}, "tenant"),
        ({"sub": "a" * 1000}, "sub"),
        ({"roles": {"operator": False}}, "not a list"),
        ({"context": "gold"}, "not an object"),
        ({"exp": None}, "exp"),
        ({"exp": "NaN"}, "exp"),
        ({"nbf": time.time() + 10**6}, "not yet valid"),
        ({"aud": "another"}, "audience"),
        ({"iat": "yesterday"}, "iat"),
        ({"exp": float("inf")}, ""),
    ],
)
async def test_a_token_with_unusable_claims_is_refused(claims, error_pattern):
    with pytest.raises(HttpError, match=f"(?i)401.*{error_pattern}"):
        await verify_claims({"sub": "ann", "tenant": "acme", **claims})


@pytest.mark.parametrize(
    "claims",
    [
        {"sub": "0oa1", "cid": "0oa1"},
        {"sub": "billing-job", "cid": "0oa1", "ver": 1, "scp": ["pay"]},
        {"sub": "agt_1", "azp": "abc", "sub_profile": "ai_agent"},
        {"sub_profile": "service"},
        {"sub_profile": "service ai_agent"},
        {"sub_profile": ["user", "ai_agent"]},
        {"sub_profile": "robot"},
        {"sub_profile": "user", "client_profile": "service ai_agent"},
        {"sub_profile": "user", "act": {"sub": "agt_1", "sub_profile": "ai_agent"}},
        {"gty": ["client_credentials"]},
        {"grant_type": "client_credentials"},
        {"idtyp": "user", "xms_sub_fct": "3 13"},
        {"idtyp": "user", "xms_act_fct": "3 9 11"},
        {"client_id": "bank", "clientHost": "192.0.2.1"},
        {"preferred_username": "ak-bank-client_credentials"},
        {"email": "bank@shop.iam.gserviceaccount.com"},
        {"sub": "system:serviceaccount:shop:bank"},
        {"aut": "APPLICATION"},
    ],
    ids=str,
)
async def test_a_client_credentials_token_is_a_machine_token(claims):
    assert (await verify_claims({"sub": "ann", "tenant": "acme", **claims})).is_machine


@pytest.mark.parametrize(
    "claims",
    [
        {"cid": "0oa1", "uid": "00u1", "ver": 1, "scp": ["openid"]},
        {"cid": "customer-7"},
        {"sub_profile": "user", "client_profile": "browser_app"},
        {"idtyp": "user", "xms_sub_fct": "3 10", "xms_act_fct": "3 9"},
        {"gty": "password", "azp": "abc"},
        {"aut": "APPLICATION_USER"},
    ],
    ids=str,
)
async def test_a_persons_token_is_not_a_machine_token(claims):
    assert not (await verify_claims({"sub": "ann", "tenant": "acme", **claims})).is_machine


async def test_a_token_without_sub_that_names_a_client_is_a_machine_token():
    assert (await verify_claims({"client_id": "bank", "tenant": "acme"}, {"sub": "client_id"})).is_machine


async def test_a_fixed_machine_claim_does_not_override_the_tokens_own():
    assert (
        await verify_claims({"sub": "cron", "tenant": "acme", "machine": True}, {"machine": {"value": False}})
    ).is_machine


@pytest.mark.parametrize(
    ("claims", "expected_roles"),
    [
        ({"tenant": "100"}, {"finance", "hr"}),
        ({"tenant": "200", ZITADEL_ORGANIZATION: "100"}, {"operator", "hr"}),
        ({"tenant": "300", ZITADEL_ORGANIZATION: "100"}, set()),
        ({"tenant": "acme.example"}, {"finance", "hr"}),
        ({"tenant": "Acme Ltd", ZITADEL_ORGANIZATION: "100"}, {"finance", "hr"}),
        ({"tenant": "Acme Ltd"}, set()),
        ({"tenant": "Acme Ltd", ZITADEL_ROLES: {"finance": {"100": "acme.example"}}}, {"finance"}),
        ({"tenant": "100", ZITADEL_ROLES: [{"finance": {"100": "acme.example"}}]}, {"finance"}),
        ({"tenant": "100", ZITADEL_ROLES: {}}, set()),
    ],
)
async def test_a_zitadel_role_holds_only_in_the_organization_that_granted_it(claims, expected_roles):
    grants = {
        "finance": {"100": "acme.example"},
        "operator": {"200": "zeta.example"},
        "hr": {"100": "acme.example", "200": "zeta.example"},
    }
    assert (
        await verify_claims({"sub": "kim", ZITADEL_ROLES: grants, **claims}, {"roles": ZITADEL_ROLES})
    ).roles == expected_roles


@pytest.mark.parametrize(
    "claims",
    [
        {"token_use": "access", "client_id": "pages"},
        {"token_use": "access", "client_id": "bank"},
        {"aud": ["other", "pages"], "client_id": "other"},
    ],
)
async def test_a_token_for_one_of_the_audiences_is_accepted(claims):
    assert (await verify_claims({"sub": "kim", "tenant": "acme", **claims}, auth_audience="pages, bank")).user == "kim"


@pytest.mark.parametrize(
    "claims",
    [
        {"token_use": "access", "client_id": "other"},
        {"token_use": "access", "client_id": "pages", "aud": "https://other.example"},
        {"token_use": "id", "aud": "pages"},
        {"aud": "page"},
        {"aud": {"pages": 1}},
        {},
    ],
)
async def test_a_token_for_another_audience_or_an_id_token_is_refused(claims):
    with pytest.raises(HttpError, match="401"):
        await verify_claims({"sub": "kim", "tenant": "acme", **claims}, auth_audience="pages, bank")


async def test_perdures_own_token_is_accepted_with_several_audiences():
    tokens = TokenVerifier(Settings(auth_secret=SECRET, auth_audience="pages, bank"))
    assert (await tokens.verify_token(create_token("kim", audience="pages, bank"))).user == "kim"
