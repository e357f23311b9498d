-- The atomic steps of a set of records on Redis: see `Records` in protocols.py.
-- RECORDS maps an id to "version, wake, task, body", separated by tabs. WAKES holds "task, id" for
-- each record that has a wake time. Ids and tasks are JSON strings, so they hold no tab.

local META, RECORDS, WAKES = unpack(KEYS)
local call = redis.call

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local format, born, waking = unpack(call('HMGET', META, 'format', 'born', 'waking'))
if format and tonumber(format) > FORMAT then return {'format', format} end

local function parse(record) return string.match(record or '', '^([^\t]*)\t([^\t]*)\t([^\t]*)') end

local function fetch(ids)
  local found = {}
  for _, id in ipairs(ids) do
    local record = call('HGET', RECORDS, id)
    if record then found[#found + 1] = id .. '\t' .. record end
  end
  return table.concat(found, '\n')
end

local function save()
  born = born or clock[1] .. clock[2]
  call('HSET', META, 'format', FORMAT, 'born', born, 'waking', call('ZCARD', WAKES))
end

-- If an eviction policy took the index or the records, make the one fit the other again.
local function mend()
  local count = call('ZCARD', WAKES)
  if count == tonumber(waking or 0) and count <= call('HLEN', RECORDS) then return end
  call('UNLINK', WAKES)
  local all = call('HGETALL', RECORDS)
  for i = 1, #all, 2 do
    local _, wake, task = parse(all[i + 1])
    if tonumber(wake) then call('ZADD', WAKES, wake, task .. '\t' .. all[i]) end
  end
  save()
end

local steps = {}

function steps.get(text)
  local ids = {}
  for id in string.gmatch(text, '[^\n]+') do ids[#ids + 1] = id end
  return {now, fetch(ids)}
end

function steps.scan(position)
  local page, found = call('HSCAN', RECORDS, position, 'COUNT', BATCH), {}
  for i = 1, #page[2], 2 do found[#found + 1] = page[2][i] .. '\t' .. page[2][i + 1] end
  return {table.concat(found, '\n'), page[1]}
end

function steps.due(skip_text, limit, given_time)
  mend()
  if format and tonumber(format) < FORMAT then save() end
  now = tonumber(given_time) or now
  local skip, ids, first = {}, {}, 0
  for task in string.gmatch(skip_text, '[^\n]+') do skip[task] = true end
  local count = call('ZCOUNT', WAKES, '-inf', now)
  limit = tonumber(limit)
  while first < count and #ids < limit do
    for _, member in ipairs(call('ZRANGE', WAKES, first, math.min(first + limit, count) - 1)) do
      local task, id = string.match(member, '([^\t]*)\t(.*)')
      if not skip[task] and #ids < limit then ids[#ids + 1] = id end
    end
    first = first + limit
  end
  return {now, fetch(ids), call('ZRANGE', WAKES, count, count, 'WITHSCORES')[2] or ''}
end

function steps.swap(text)
  mend()
  local answers = {}
  for id, expected, new in string.gmatch(text, '([^\t\n]+)\t([^\t]*)\t([^\n]*)') do
    local old_version, _, old_task = parse(call('HGET', RECORDS, id))
    local version, wake, task = parse(new)
    local fits = (old_version or '') == expected
    answers[#answers + 1] = (fits or old_version == version) and 1 or 0
    if fits then
      if old_task then call('ZREM', WAKES, old_task .. '\t' .. id) end
      if version then call('HSET', RECORDS, id, new) else call('HDEL', RECORDS, id) end
      if version and wake ~= '' then call('ZADD', WAKES, wake, task .. '\t' .. id) end
    end
  end
  save()
  return answers
end

local answer = steps[ARGV[1]](unpack(ARGV, 2))
return {'ok', answer, born or ''}
