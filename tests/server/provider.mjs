// An OpenID provider for the tests: node provider.mjs PORT CALLBACK TOKEN_SECONDS. Any password signs any name in.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import Provider from "oidc-provider";

const [port, callback, tokenSeconds] = process.argv.slice(2);
const audience = "https://perdure.test";
// Each start makes a new key, so a restart is a rotation.
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const machine = { grant_types: ["client_credentials"], response_types: [], redirect_uris: [] };

const provider = new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys: [{ ...key, kid: randomUUID() }] },
  cookies: { keys: ["for the tests"] },
  clients: [
    { client_id: "pages", client_secret: "a secret+/", redirect_uris: [callback], grant_types: ["authorization_code", "refresh_token"] },
    { client_id: "bank", client_secret: "secret", ...machine },
  ],
  ttl: { AccessToken: Number(tokenSeconds) },
  issueRefreshToken: () => true,
  rotateRefreshToken: true,
  features: {
    revocation: { enabled: true },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      defaultResource: () => audience,
      useGrantedResource: () => true,
      getResourceServerInfo: (_, resource) => ({ scope: "", audience: resource, accessTokenFormat: "jwt" }),
    },
  },
  extraTokenClaims: () => ({ org: { id: "acme" }, groups: ["finance"] }),
});
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
