-- The tables and the views that RPD's tools expect, in its schema 2. Times are nanoseconds.

CREATE TABLE rocpd_metadata (id INTEGER PRIMARY KEY, tag TEXT NOT NULL, value TEXT NOT NULL);
CREATE TABLE rocpd_string (id INTEGER PRIMARY KEY, string TEXT NOT NULL);
CREATE TABLE rocpd_api (
    id INTEGER PRIMARY KEY,
    pid INTEGER NOT NULL,
    tid INTEGER NOT NULL,
    start INTEGER NOT NULL,
    end INTEGER NOT NULL,
    apiName_id INTEGER NOT NULL REFERENCES rocpd_string,
    args_id INTEGER NOT NULL REFERENCES rocpd_string
);
CREATE TABLE rocpd_op (
    id INTEGER PRIMARY KEY,
    gpuId INTEGER NOT NULL,
    queueId INTEGER NOT NULL,
    sequenceId INTEGER NOT NULL,
    start INTEGER NOT NULL,
    end INTEGER NOT NULL,
    description_id INTEGER NOT NULL REFERENCES rocpd_string,
    opType_id INTEGER NOT NULL REFERENCES rocpd_string
);
CREATE TABLE rocpd_api_ops (
    id INTEGER PRIMARY KEY,
    api_id INTEGER NOT NULL REFERENCES rocpd_api,
    op_id INTEGER NOT NULL REFERENCES rocpd_op
);

CREATE VIEW api AS
SELECT call.id, pid, tid, start, end, name.string AS apiName, label.string AS args
FROM rocpd_api call
JOIN rocpd_string name ON name.id = apiName_id
JOIN rocpd_string label ON label.id = args_id;

CREATE VIEW op AS
SELECT work.id, gpuId, queueId, sequenceId, start, end, name.string AS description, kind.string AS opType
FROM rocpd_op work
JOIN rocpd_string name ON name.id = description_id
JOIN rocpd_string kind ON kind.id = opType_id;

CREATE VIEW top AS
SELECT
    description AS Name,
    count(*) AS TotalCalls,
    sum(end - start) / 1000 AS TotalDuration_us,
    avg(end - start) / 1000 AS Ave_us,
    100.0 * sum(end - start) / sum(sum(end - start)) OVER () AS Percentage
FROM op
GROUP BY description
ORDER BY sum(end - start) DESC;

CREATE VIEW busy AS
WITH wall AS (SELECT max(end) - min(start) AS WallTime FROM rocpd_op)
SELECT gpuId, sum(end - start) AS GpuTime, WallTime, 1.0 * sum(end - start) / WallTime AS Busy
FROM rocpd_op, wall
GROUP BY gpuId;
