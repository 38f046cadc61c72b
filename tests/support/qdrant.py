"""A fake Qdrant server: its REST API in strict mode, as documented, in front of its real engine.

Every request must fit the schema in Qdrant's client.
"""

import asyncio
import uuid
from collections import defaultdict
from itertools import chain

import qdrant_edge as edge
from aiohttp import web
from qdrant_client import models
from qdrant_client.local.qdrant_local import QdrantLocal

_DONE = {"operation_id": 0, "status": "completed"}
Update = edge.UpdateOperation


class FakeQdrantServer:
    def __init__(self, directory):
        self.directory = directory
        self.version = "1.20.2"
        self.down = False
        self.key = None
        # The key's access: "manage", or else "rw", "prw" or "r" to the collection `scope` alone.
        self.access = "manage"
        self.scope = None
        self.strict_mode = None  # the `strict_mode_config` of every collection
        self.refused = []
        self.queries = 0
        # Set to a Barrier to tell that many clients that the collection is missing before any can create it.
        self.race = None
        self.shards = {}
        self.configs = {}
        self.indexes = defaultdict(dict)

    def drop_collections(self):
        for name in list(self.shards):
            self._drop_collection(name)

    def points(self):
        """Every point that has a vector, in every collection."""
        scroll_request = edge.ScrollRequest(limit=10_000, with_payload=True, with_vector=True)
        return [point for shard in self.shards.values() for point in shard.scroll(scroll_request)[0] if point.vector]

    def ids(self):
        return {point.id.hex for point in self.points()}

    def snapshot(self):
        """Returns a function that puts every collection back as it is now."""
        scroll_request = edge.ScrollRequest(limit=10_000, with_payload=True, with_vector=True)
        points_by_collection = {name: shard.scroll(scroll_request)[0] for name, shard in self.shards.items()}

        def restore_snapshot():
            for name, points in points_by_collection.items():
                self.shards[name].update(Update.delete_points_by_filter(edge.Filter()))
                self.shards[name].update(
                    Update.upsert_points([edge.Point(point.id, point.vector or {}, point.payload) for point in points])
                )

        return restore_snapshot

    async def handle_request(self, request):
        if self.down:
            return web.Response(status=503)
        if not request.match_info["path"]:
            return web.json_response({"title": "qdrant - vector search engine", "version": self.version})
        if self.key and (api_key := request.headers.get("api-key")) != self.key:
            return web.json_response({"status": {"error": "Invalid API key"}}, status=403 if api_key else 401)
        _, name, *path_parts = request.match_info["path"].split("/")
        endpoint = (request.method, "/".join(path_parts))
        if not self._is_allowed(endpoint, name):
            return web.json_response({"status": {"error": f"Forbidden: {self.access} access"}}, status=403)
        if endpoint == ("GET", "exists") and (barrier := self.race):
            await barrier.wait()
            self.race = None
            result = {"exists": False}
        else:
            result = self.dispatch_request(endpoint, name, await request.json() if request.can_read_body else None)
            await asyncio.sleep(0)
        return web.json_response({"result": result, "status": "ok", "time": 0})

    def _is_allowed(self, endpoint, name):
        if self.access == "manage":
            return True
        if name != self.scope or endpoint in (("PUT", ""), ("DELETE", "")):
            return False
        if endpoint == ("PUT", "index"):
            return self.access == "rw"
        return self.access != "r" or endpoint not in (("PUT", "points"), ("POST", "points/delete"))

    def _enforce_strict_mode(self, endpoint, body):
        """Refuse what the limits on exact counts, filters and batches forbid."""
        limits = self.strict_mode if self.strict_mode and self.strict_mode["enabled"] else {}
        if endpoint == ("POST", "points/count") and body["exact"] and limits.get("search_allow_exact") is False:
            raise web.HTTPBadRequest(text="Exact search disabled!")
        searches = body["searches"] if endpoint == ("POST", "points/query/batch") else []
        conditions = [search["filter"]["must"] for search in searches]
        sizes = {
            "upsert_max_batchsize": [len(body["points"])] if endpoint == ("PUT", "points") else [],
            "search_max_batchsize": [len(searches)],
            "max_query_limit": [search["limit"] for search in searches],
            "filter_max_conditions": list(map(len, conditions)),
            "condition_max_size": [
                len(condition.get("has_id") or condition.get("match", {}).get("any", ()))
                for condition in chain(*conditions)
            ],
        }
        for name in sizes.keys() & limits.keys():
            if max(sizes[name], default=0) > limits[name]:
                raise web.HTTPBadRequest(text=f"Limit exceeded: {name}")

    def dispatch_request(self, endpoint, name, body):
        match endpoint:
            case "GET", "exists":
                return {"exists": name in self.shards}
            case "DELETE", "":
                return name in self.shards and self._drop_collection(name)
            case "PUT", "" if name in self.shards:
                self.refused.append(409)
                raise web.HTTPConflict()
            case "PUT", "":
                return self._create_collection(name, models.CreateCollection(**body))
        if not (shard := self.shards.get(name)):
            raise web.HTTPNotFound()
        self._enforce_strict_mode(endpoint, body)
        return self._dispatch_collection_request(endpoint, name, shard, body)

    def _dispatch_collection_request(self, endpoint, name, shard, body):
        match endpoint:
            case "GET", "":
                (local_client := QdrantLocal(":memory:")).create_collection(name, self.configs[name].vectors)
                collection = local_client.get_collection(name).model_dump(mode="json")
                collection["config"]["strict_mode_config"] = self.strict_mode
                return collection | {"payload_schema": self.indexes[name]}
            case "PUT", "index":
                index = models.CreateFieldIndex(**body)
                self.indexes[name][index.field_name] = {"data_type": index.field_schema.type.value, "points": 0}
            case "PUT", "points":
                shard.update(Update.upsert_points(list(map(_convert_point, models.PointsList(**body).points))))
            case "POST", "points/delete" if "points" in body:
                shard.update(Update.delete_points(models.PointIdsList(**body).points))
            case "POST", "points/delete":
                shard.update(
                    Update.delete_points_by_filter(self._convert_filter(name, models.FilterSelector(**body).filter))
                )
            case "POST", "points":
                return list(map(_serialize_point, shard.retrieve(models.PointRequest(**body).ids, True, False)))
            case "POST", "points/count":
                return {
                    "count": shard.count(
                        edge.CountRequest(filter=self._convert_filter(name, models.CountRequest(**body).filter))
                    )
                }
            case "POST", "points/scroll":
                scroll_request = models.ScrollRequest(**body)
                points, next_offset = shard.scroll(
                    edge.ScrollRequest(
                        scroll_request.offset, scroll_request.limit, self._convert_filter(name, scroll_request.filter)
                    )
                )
                return {
                    "points": list(map(_serialize_point, points)),
                    "next_page_offset": next_offset and str(next_offset),
                }
            case "POST", "points/query/batch":
                return [
                    {"points": self._query_points(name, search)} for search in models.QueryRequestBatch(**body).searches
                ]
            case _:
                raise web.HTTPNotImplemented()
        return _DONE

    def _create_collection(self, name, config):
        (directory := self.directory / uuid.uuid4().hex).mkdir(parents=True)
        dense = {
            key: edge.EdgeVectorParams(parameters.size, getattr(edge.Distance, parameters.distance.value))
            for key, parameters in config.vectors.items()
        }
        sparse = {
            key: edge.EdgeSparseVectorParams(modifier=edge.Modifier.Idf if parameters.modifier == "idf" else None)
            for key, parameters in (config.sparse_vectors or {}).items()
        }
        self.shards[name] = edge.EdgeShard.create(
            str(directory), edge.EdgeConfig(dense, sparse, wal_enabled=False, max_search_threads=1)
        )
        self.configs[name] = config
        return True

    def _drop_collection(self, name):
        self.shards.pop(name).close()
        self.indexes.pop(name, None)
        return True

    def _query_points(self, name, search):
        self.queries += 1
        vector = search.query.nearest if isinstance(search.query, models.NearestQuery) else search.query
        idf = (
            search.params and search.params.idf and edge.IdfParams(self._convert_filter(name, search.params.idf.corpus))
        )
        request = edge.QueryRequest(
            search.limit,
            query=edge.Query.Nearest(_convert_vector(vector), search.using),
            filter=self._convert_filter(name, search.filter),
            params=edge.SearchParams(idf=idf),
            with_payload=search.with_payload,
        )
        return [
            _serialize_point(point) | {"score": point.score, "version": 0} for point in self.shards[name].query(request)
        ]

    def _convert_filter(self, name, point_filter):
        assert point_filter.model_fields_set == {"must"}
        return edge.Filter(must=[self._convert_condition(name, condition) for condition in point_filter.must])

    def _convert_condition(self, name, condition):
        if isinstance(condition, models.HasIdCondition):
            return edge.HasIdCondition(set(condition.has_id))
        if condition.key not in self.indexes[name]:
            self.refused.append(400)
            raise web.HTTPBadRequest(text="Index required but not found")
        if condition.range:
            return edge.FieldCondition(condition.key, range=edge.RangeFloat(**dict(condition.range)))
        is_single_value = isinstance(condition.match, models.MatchValue)
        return edge.FieldCondition(
            condition.key,
            match=edge.MatchValue(condition.match.value) if is_single_value else edge.MatchAny(condition.match.any),
        )


def _convert_vector(vector):
    return edge.SparseVector(vector.indices, vector.values) if isinstance(vector, models.SparseVector) else vector


def _convert_point(point):
    return edge.Point(point.id, {name: _convert_vector(vector) for name, vector in point.vector.items()}, point.payload)


def _serialize_point(point):
    return {"id": str(point.id), "payload": point.payload}
