// An OpenID Connect provider on loopback, on the certified library oidc-provider. Its form takes any known name.
//   node oidc_provider.mjs FOLDER_WITH_NODE_MODULES REDIRECT_URI PEOPLE_AS_JSON
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { text } from "node:stream/consumers";

const [folder, redirect, people] = process.argv.slice(2);
const { default: Provider } = await import(createRequire(`${folder}/`).resolve("oidc-provider"));
const FORM = `<link rel="icon" href="data:,"><form method="post"><input name="sub" aria-label="Name"><button>Go on</button></form>`;

const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "backtrail", client_secret: "s3cret", redirect_uris: [redirect] }],
    claims: { email: ["email", "email_verified"], profile: ["preferred_username", "groups"] },
    features: { devInteractions: { enabled: false } },
    pkce: { required: () => true },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...JSON.parse(people)[sub] }) }),
  });

  async function interact(request, response) {
    if (request.method === "GET") return response.setHeader("content-type", "text/html").end(FORM);
    const accountId = new URLSearchParams(await text(request)).get("sub");
    if (!accountId) return provider.interactionFinished(request, response, { error: "access_denied" });
    const grant = new provider.Grant({ accountId, clientId: "backtrail" });
    grant.addOIDCScope("openid email profile");
    return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
  }

  const answer = provider.callback();
  server.on("request", (request, response) => (request.url.startsWith("/interaction/") ? interact : answer)(request, response));
  console.log(`issuer ${issuer}`);
});
