-- The steps that write for a rule runner. This follows map_saving.lua.
-- The rule is that of sql/rule.py, which explains it.

-- Each line is a stamp, a span and a `seen_at`, and then keys, each after a tab. The reply is the
-- clock, and the keys that were missed; or if the batch is too late, the clock alone.
function steps.refresh(sent_us, text)
  if clock_us - sent_us > LATE_MS * 1000 then return {clock_us} end
  local names, whens, count, wants_own = {}, {}, 0, false
  for made_us, span, seen_at, keys in string.gmatch(text, '(%d+) (%S+) (%d+)([^\n]*)') do
    local seen, is_dated = math.floor(math.min(made_us, clock_us) / 1000) - meta.skew, seen_at ~= '0'
    if is_dated then seen = math.min(seen, seen_at) end
    local when = {seen = seen, age = since(seen), span = number(span), is_dated = is_dated}
    wants_own = wants_own or when.span == OWN_SPAN
    for name in string.gmatch(keys, '[^\t]+') do
      count = count + 1
      names[count], whens[count] = name, when
    end
  end
  local heard, owns = many('HMGET', SEEN, names), wants_own and many('HMGET', OWN, names)
  local old = call('ZCOUNT', DUE, '-inf', '(' .. int(now)) > 0 and many('ZMSCORE', DUE, names) or {}
  local missed, latest, deadlines, hearing, n = {}, {}, {}, {}, 0
  for i = 1, count do
    local name, when = names[i], whens[i]
    local before, is_own = latest[name] or number(heard[i]), when.span == OWN_SPAN
    if not before or old[i] and number(old[i]) < now or is_own and not owns[i] or when.is_dated and before > wall then
      missed[#missed + 1] = name
    elseif (before <= when.seen or before > wall) and (is_own or when.age <= when.span) then
      n, latest[name] = n + 2, when.seen
      deadlines[n - 1], deadlines[n] = as_text[now - when.age + (is_own and owns[i] or when.span)], name
      hearing[n - 1], hearing[n] = name, as_text[when.seen]
    end
  end
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, hearing)
  save()
  return {clock_us, concat(missed, '\n')}
end

local function fields(count) return string.rep('([^\t]*)\t', count - 1) .. '(.*)' end
local THREE_FIELDS, FIVE_FIELDS, SIX_FIELDS = fields(3), fields(5), fields(6)

-- A revision is a line that begins with "K". After it come its parts ("P", or "G" for one with a
-- `seen_before`), its removals ("X"), the counts that it adds to ("N") and its further lines ("L").
function steps.revise(text)
  local answers, fits, gone, deadlines, seens, values = {}, false, {}, {}, {}, {}
  local guarded, details, spans, spanless = {}, {}, {}, {}
  local function put(name, value, deadline, seen)
    if value == '' then gone[#gone + 1] = name return end
    local n = #values
    deadlines[n + 1], deadlines[n + 2], seens[n + 1], seens[n + 2] = deadline, name, name, seen
    values[n + 1], values[n + 2] = name, value
  end
  for letter, name, rest in string.gmatch(text, '(%u)([^\t]+)\t([^\n]*)') do
    if letter == 'K' then
      local old, new, deadline, line, old_tag, new_tag = match(rest, SIX_FIELDS)
      local found = call('HGET', VALUES, name) or ''
      fits = found == old
      answers[#answers + 1] = (fits or found == new) and '1' or '0'
      if fits and new ~= old then put(name, new, deadline, as_text[wall]) end
      if fits and line ~= '' then log('C', name, as_text[wall], line) end
      if fits and old_tag ~= new_tag then
        if old_tag ~= '' then call('ZREM', TAGS, old_tag .. ' ' .. name) end
        if new_tag ~= '' then call('ZADD', TAGS, 0, new_tag .. ' ' .. name) end
      end
    elseif fits and letter == 'P' then
      put(name, match(rest, THREE_FIELDS))
    elseif fits and letter == 'G' then
      guarded[#guarded + 1], details[#details + 1] = name, rest
    elseif fits and letter == 'L' then
      log('C', name, as_text[wall], rest)
    elseif fits and letter == 'N' then
      meta[name] = meta[name] + 1
    elseif fits then
      removals[name] = number(call('ZMSCORE', REMOVALS, name)[1])
      remember(name, number(rest))
    end
  end
  for i, stored_seen in ipairs(many('HMGET', SEEN, guarded)) do
    local name, value, deadline, seen, span, seen_before = guarded[i], match(details[i], FIVE_FIELDS)
    if stored_seen and stored_seen ~= seen_before and number(stored_seen) > number(seen) then
      if value == '' then value = call('HGET', VALUES, name) end
      seen, deadline = stored_seen, int(now - since(number(stored_seen)) + span)
    end
    put(name, value, deadline, seen)
    if span == '0' then spanless[#spanless + 1] = name else spans[#spans + 1], spans[#spans + 2] = name, span end
  end
  delete(gone)
  many('HDEL', OWN, spanless)
  many('HSET', OWN, spans)
  many('ZADD', DUE, deadlines)
  many('HSET', SEEN, seens)
  many('HSET', VALUES, values)
  save()
  return concat(answers)
end

return finish()
