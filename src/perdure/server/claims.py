"""Provider-specific claims: the detection of machine tokens, and Zitadel's role grants."""

import re
from typing import Any

_MACHINE_PROFILES = {"ai_agent", "service", "device"}
_ENTRA_AGENT_FACETS = {"11", "13"}  # an agent identity, and an agent's user account
_WORKLOAD_SUBJECT_PREFIXES = ("spiffe://", "system:serviceaccount:", "repo:")  # SPIFFE, Kubernetes, GitHub Actions
_ZITADEL_APPLICATION_ID = re.compile(r"\d+(@.*)?")
_ZITADEL_USER_ORGANIZATION = "urn:zitadel:iam:user:resourceowner:id"


def is_machine_token(claims: dict[str, Any]) -> bool:
    """Return whether a program holds this token, either for itself or as a user's delegate."""
    return _is_client_token(claims) or _is_service_account_token(claims) or _is_agent_token(claims)


def _is_client_token(claims: dict[str, Any]) -> bool:
    """Detect the client credentials grant."""
    subject = str(claims.get("sub"))
    client_ids = [claims.get(name) for name in ("client_id", "azp", "cid", "appid")]
    grant_types = _split_claim(claims, "gty") | _split_claim(claims, "grant_type")
    is_okta_token = "cid" in claims and ("ver" in claims or "scp" in claims)
    return (
        subject in client_ids  # RFC 9068, Cognito, Okta
        or subject.endswith("@clients")  # Auth0
        or ("sub" not in claims and "client_id" in claims)  # Duende, PingOne
        or bool(grant_types & {"client-credentials", "client_credentials"})
        or (is_okta_token and "uid" not in claims)  # an administrator can change Okta's `sub`, but not `uid`
        or claims.get("idtyp") in ("app", "device")  # Entra
        or ("tid" in claims and subject == claims.get("oid"))  # Entra, where `idtyp` is optional
        or claims.get("aut") == "APPLICATION"  # WSO2
    )


def _is_service_account_token(claims: dict[str, Any]) -> bool:
    """Detect a program that has a user account of its own."""
    username = str(claims.get("preferred_username"))
    return (
        username.startswith("service-account-")  # Keycloak
        or "clientHost" in claims  # Keycloak, without the scope `profile`
        or (username.startswith("ak-") and username.endswith("-client_credentials"))  # authentik
        or str(claims.get("email")).endswith(".gserviceaccount.com")  # Google
        or str(claims.get("sub")).startswith(_WORKLOAD_SUBJECT_PREFIXES)
        or _is_zitadel_service_user(claims)
    )


def _is_zitadel_service_user(claims: dict[str, Any]) -> bool:
    """Detect a `client_id` that is a login name. For a person it is an application's id, which is also in `aud`."""
    if "client_id" not in claims or not any(name.startswith("urn:zitadel:") for name in claims):
        return False
    client_id = str(claims["client_id"])
    return client_id not in _split_claim(claims, "aud") and not _ZITADEL_APPLICATION_ID.fullmatch(client_id)


def _is_agent_token(claims: dict[str, Any]) -> bool:
    """Detect an AI agent, and any other actor that uses a person's identity."""
    subject_profiles = _split_claim(claims, "sub_profile")  # OAuth entity profiles, which Auth0 uses
    entra_facets = _split_claim(claims, "xms_sub_fct") | _split_claim(claims, "xms_act_fct")
    return (
        bool(claims.get("act"))  # RFC 8693
        or bool(subject_profiles and "user" not in subject_profiles)
        or bool(subject_profiles & _MACHINE_PROFILES)
        or "ai_agent" in _split_claim(claims, "client_profile")
        or bool(entra_facets & _ENTRA_AGENT_FACETS)
    )


def _split_claim(claims: dict[str, Any], name: str) -> set[str]:
    """Return the values of a claim that is a list or a space-separated string."""
    value = claims.get(name) or []
    return set(map(str, value)) if isinstance(value, list) else set(str(value).split())


def flatten_role_grants(roles: Any, claims: dict[str, Any], tenant: str | None) -> Any:
    """Turn Zitadel's `{role: {organization_id: domain}}` into a list of roles. Return any other value unchanged.

    A role that was granted in one organization does not apply in another. `tenant` is None for a single-tenant
    deployment, in which every role applies.
    """
    if isinstance(roles, list) and all(isinstance(item, dict) for item in roles):
        grants = [grant for item in roles for grant in item.items()]
    elif isinstance(roles, dict):
        grants = list(roles.items())
    else:
        return roles
    if not all(isinstance(organizations, dict) for _, organizations in grants):
        return roles

    def list_roles_in_organization(organization: Any) -> list[str]:
        return [role for role, domains in grants if organization in [*domains, *domains.values()]]

    if tenant is None:
        return [role for role, _ in grants]
    # The tenant is an organization's id or domain, or else another name for the user's own organization.
    if tenant_roles := list_roles_in_organization(tenant):
        return tenant_roles
    if tenant.isdecimal():
        return []
    if _ZITADEL_USER_ORGANIZATION in claims:
        return list_roles_in_organization(claims[_ZITADEL_USER_ORGANIZATION])
    organization_ids = {organization_id for _, domains_by_id in grants for organization_id in domains_by_id}
    return [role for role, _ in grants] if len(organization_ids) <= 1 else []
